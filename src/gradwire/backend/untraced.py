"""Keeps torch.compile out of the backend's Python code, as it stays out of Gloo's C++."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

F = TypeVar("F", bound=Callable[..., Any])

_SKIP = eval_frame._FrameAction.SKIP


def untraced(function: F) -> F:
    """Makes Dynamo run `function`, and all that it calls, without tracing it.

    `torch.compiler.disable` does the same, but takes seconds to import and slows every call.
    """
    strategy = eval_frame._FrameExecStrategy(_SKIP, _SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    function.__dict__["_torchdynamo_disable"] = True  # otherwise a traced caller would inline it
    return function
