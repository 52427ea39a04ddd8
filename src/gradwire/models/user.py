"""Imports and calls the user's model, given as `package.module:callable` or `file.py:callable`."""

import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradwire.errors import UsageError
from gradwire.models.process_group import single_process_group
from gradwire.models.shapes import Shapes, module_shapes
from gradwire.system.files import user_path
from gradwire.system.imports import one_line
from gradwire.training.replica import Replica

# The user's file is imported under this name, since its own might be taken, as `random` is.
_FILE_MODULE = "_gradwire_model"
# Source that matches may have stored its rank or the world size when it was imported.
_READS_RANK = re.compile(rb"distributed|RANK|WORLD_SIZE")
# The user's modules that this process has imported, by name: their file, and the job they saw.
_imported: dict[str, tuple[Path, object]] = {}


@contextlib.contextmanager
def _reimport_if_stale(job: object, folder: Path) -> Iterator[None]:
    """Makes the block import the user's modules again if they may remember another job's ranks.

    Under torchrun, one process builds the model alone for its shapes, and then again as rank 0.
    """
    stale = {name: file for name, (file, seen) in _imported.items() if seen != job}
    if any(_READS_RANK.search(file.read_bytes()) for file in stale.values() if file.is_file()):
        for name in stale:
            del _imported[name]
            sys.modules.pop(name, None)
    before = set(sys.modules)
    try:
        yield
    finally:
        for name in sys.modules.keys() - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and _is_user_file(file, folder) and name != _FILE_MODULE:
                _imported[name] = Path(file), job


def _is_user_file(file: str, folder: Path) -> bool:
    """Returns whether `file` is in the user's `folder`, and is neither ours nor a library's."""
    ours = Path(file).is_relative_to(Path(__file__).parents[1])
    library = "site-packages" in file or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return Path(file).is_relative_to(folder) and not (ours or library)


@contextlib.contextmanager
def _as_if_run_in(folder: Path) -> Iterator[None]:
    """Runs the block with `folder` on the import path, without our flags, printing to stderr.

    It restores the working folder afterwards, in case the user's code changes it.
    """
    path, argv = sys.path[:], sys.argv
    sys.path.insert(0, str(folder))
    sys.argv = argv[:1]
    try:
        with contextlib.redirect_stdout(sys.stderr), contextlib.chdir(Path.cwd()):
            yield
    finally:
        sys.path[:], sys.argv = path, argv


def _folder_of(name: str) -> Path:
    """Returns the folder of the user's file, or the working folder if `name` names a module."""
    source = name.rpartition(":")[0]
    return user_path(source).absolute().parent if source.endswith(".py") else Path.cwd()


def _load(name: str) -> Any:
    """Imports the module or file in `name`, and returns the attribute that follows the colon."""
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        return attrgetter(attribute)(importlib.import_module(source))
    spec = importlib.util.spec_from_file_location(_FILE_MODULE, user_path(source))
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return attrgetter(attribute)(module)


def _creator_arguments(creator: Callable[..., object], name: str) -> tuple[int, ...]:
    """Returns the arguments to call `creator` with: none, or worker 0 and device 0."""
    signature = inspect.signature(creator)
    # The parameters' names are checked, since Net(hidden, classes) would accept two zeros too.
    with contextlib.suppress(TypeError, ValueError):
        worker, device = signature.bind(0, 0).arguments
        if re.search("worker|^_", worker) and re.search("dev|^_", device):
            return (0, 0)
    with contextlib.suppress(TypeError):
        signature.bind()
        return ()
    raise UsageError(
        f"{name} must take no arguments, or (worker, device); wrap it in one that does"
    )


def _create(creator: object, name: str) -> object:
    """Returns what `creator` builds, on the meta device if possible. A module is returned as is."""
    if isinstance(creator, nn.Module):
        return creator
    if not callable(creator):
        raise UsageError(f"{name} cannot be called; name a function that returns a module")
    arguments = _creator_arguments(creator, name)
    # The meta device costs no memory, but code that reads or moves its weights fails there.
    with contextlib.suppress(Exception), torch.device("meta"):
        return creator(*arguments)
    return creator(*arguments)


def _user_location(error: BaseException, folder: Path) -> str:
    """Returns ` at FILE:LINE` for the innermost frame of the user's code, or "" without one."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if _is_user_file(frame.filename, folder)]
    return f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def user_replica(name: str, worker: int, device: int) -> object:
    """Calls the user's function on a rank, and returns its result, which should be a `Replica`.

    The user's folder stays on the import path. `user_shapes` must have accepted `name`.
    """
    folder = _folder_of(name)
    sys.path.insert(0, str(folder))
    with _as_if_run_in(folder), _reimport_if_stale(dist.group.WORLD, folder):
        creator = _load(name)
        if isinstance(creator, nn.Module) or not _creator_arguments(creator, name):
            raise UsageError(f"{name} must take (worker, device) and return a gradwire.Replica")
        return creator(worker, device)


def _create_in_one_process(name: str, folder: Path, ranks: int) -> object:
    """Calls the creator in a job of one rank, or if it fails there, as the first of `ranks`."""

    def create(size: int) -> object:
        with _as_if_run_in(folder), single_process_group(size), _reimport_if_stale(size, folder):
            return _create(_load(name), name)

    try:
        return create(1)
    except Exception:
        if ranks == 1:
            raise
    return create(ranks)


def user_shapes(name: str, ranks: int = 1) -> Shapes:
    """Returns the shapes of the user's model, which is meant for a job of `ranks`."""
    source, folder = name.rpartition(":")[0], _folder_of(name)
    if source.endswith(".py") and not user_path(source).is_file():
        raise UsageError(f"there is no file {source}; check the path")
    try:
        created = _create_in_one_process(name, folder, ranks)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"cannot load {name} ({one_line(error)}{_user_location(error, folder)}); "
            "name a callable that returns a torch.nn.Module"
        ) from None
    module = created if isinstance(created, nn.Module) else getattr(created, "module", None)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{name} returned {type(created).__name__}; return a torch.nn.Module")
    return dataclasses.replace(module_shapes(module), trainable=isinstance(created, Replica))
