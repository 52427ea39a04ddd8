"""Loads large libraries quickly, and explains when one is missing or fails to load."""

import gc
import importlib.util
import resource
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from gradwire.units import format_size

# Modules whose errors are not those of a library: ours, and the user's own script or model file.
_NOT_LIBRARIES = ("gradwire", "__main__", "_gradwire_model")


def missing(module: str, name: str, extra: str) -> str | None:
    """Returns a message that names the extra to install, or None if `module` is installed."""
    if importlib.util.find_spec(module):
        return None
    return f"{name} is missing; install gradwire's extra '{extra}'"


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Pauses the garbage collector in the block, and then exempts all existing objects from it.

    Keeping the collector off torch's objects saves about a second per process. Use it only in
    Gradwire's own processes, since what is imported inside lives until they exit.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def one_line(error: BaseException) -> str:
    """Returns another library's exception, cut down to fit in one of our messages."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0].rstrip('.') if lines else 'no message'}"


def memory_limit_note() -> str | None:
    """Names this process's limit on memory and the fix, if it has such a limit."""
    for kind, flag in ((resource.RLIMIT_AS, "-v"), (resource.RLIMIT_DATA, "-d")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"the memory limit is {format_size(limit)} (ulimit {flag}), so try raising it"
    return None


def _failed_library(error: BaseException) -> str | None:
    """Returns the innermost package that was being imported when `error` was raised."""
    modules = [
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "<module>"
    ]
    # A missing module has no frame, nor has a compiled one, whose name lacks its package.
    if isinstance(error, ImportError) and error.name:
        modules.insert(len(modules) if isinstance(error, ModuleNotFoundError) else 0, error.name)
    packages = [module.partition(".")[0] for module in modules]
    libraries = [name for name in packages if name and name not in _NOT_LIBRARIES]
    # Whichever library imported a standard module is the one that the user knows.
    installed = [name for name in libraries if name not in sys.stdlib_module_names]
    return next(reversed(installed or libraries), None)


def describe_load_failure(error: BaseException) -> str | None:
    """Returns one line that names the library, if `error` was raised while importing one."""
    library = _failed_library(error)
    if library is None:
        return None
    # NumPy and others wrap the loader's own message in a page of advice.
    cause = error.__cause__ or error
    fix = memory_limit_note() or f"check it with `python -c 'import {library}'`, and reinstall it"
    return f"cannot load {library} ({one_line(cause)}); {fix}"


@contextmanager
def exit_if_a_library_fails(prefix: str = "") -> Iterator[None]:
    """Ends a process of ours with one line, not a traceback, if a library does not load."""
    try:
        yield
    except Exception as error:
        if reason := describe_load_failure(error):
            sys.exit(prefix + reason)
        raise
