"""Finds the line of the user's code behind a call, and which kind of parallelism made the call."""

import functools
import os
import sys
from pathlib import Path
from types import FrameType

_HERE = str(Path(__file__).parent)
_STANDARD_LIBRARY = str(Path(os.__file__).parent)
_LIBRARY_MARKS = ("/site-packages/", "/dist-packages/", "/torchinductor_")
# The role of a collective, by the innermost of these files that is on the stack. Tensor and
# pipeline parallelism go through DTensor, compiled graphs, or autograd functions of their own.
_ROLES = {
    "/torch/autograd/graph.py": "ddp",  # DDP's reducer is C++, and is called by autograd itself
    "/ddp_comm_hooks/": "ddp",
    "/gradwire/training/quantized_hook.py": "hook",
    "/torch/nn/parallel/": "ddp",
    "/torch/nn/modules/_functions.py": "other",  # SyncBatchNorm
    "/torch/distributed/fsdp/": "fsdp",
    "/torch/distributed/tensor/": "model",
    "/torch/distributed/pipelining/": "model",
    "/torch/autograd/function.py": "model",
    "/torchinductor_": "model",
}
_MOST_FRAMES = 40


@functools.lru_cache(4096)
def is_user_file(name: str) -> bool:
    """Returns whether the file is the user's own: not of Python, of a library, or of Gradwire."""
    if name.startswith("<"):  # generated code, unless the job itself is given with `python -c`
        return name == "<stdin>" or (name == "<string>" and sys.argv[:1] == ["-c"])
    # These two may be installed in editable mode, outside site-packages.
    packages = [getattr(sys.modules.get(each), "__path__", []) for each in ("torch", "gradwire")]
    folders = (_HERE, _STANDARD_LIBRARY, *(folder for path in packages for folder in path))
    in_library = any(mark in name for mark in _LIBRARY_MARKS)
    return not (in_library or name.startswith(tuple(f"{folder}/" for folder in folders)))


@functools.lru_cache(4096)
def _describe_file(name: str) -> tuple[bool, str, str, bool]:
    """Returns whether a file is the user's, its base name, the role it shows, and if it is ours."""
    role = next((role for mark, role in _ROLES.items() if mark in name), "")
    return is_user_file(name), name.rpartition("/")[2], role, name.startswith(_HERE)


def site_and_role(frame: FrameType | None) -> tuple[str, str]:
    """Returns the innermost line of the user's code, as `train.py:41`, and the call's role.

    The line is empty if no code of the user's is on the stack, as on a GPU's autograd thread.
    """
    role, in_recorder = "", True
    while frame:
        is_user, name, shown_role, is_ours = _describe_file(frame.f_code.co_filename)
        if is_user:
            # The user's own autograd function or hook is known by what called it.
            caller = frame.f_back.f_code.co_filename if frame.f_back else ""
            return f"{name}:{frame.f_lineno}", role or _describe_file(caller)[2] or "other"
        role = role or shown_role
        in_recorder = in_recorder and is_ours
        frame = frame.f_back
    return "", role or ("ddp" if in_recorder else "other")


def stack_of(frame: FrameType | None) -> list[tuple[str, int, str, bool]]:
    """Returns the file, line and function of each frame, and if it is the user's, innermost first.

    It holds no variables, and leaves out the recorder's own frames.
    """
    stack: list[tuple[str, int, str, bool]] = []
    while frame:
        file, is_user = frame.f_code.co_filename, is_user_file(frame.f_code.co_filename)
        if not file.startswith(_HERE) and len(stack) < _MOST_FRAMES * (1 + is_user):
            stack.append((file, frame.f_lineno or 0, frame.f_code.co_name, is_user))
        frame = frame.f_back
    return stack
