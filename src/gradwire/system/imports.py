"""Loading large libraries quickly, and doing without optional ones."""

import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager


def missing(module: str, name: str, extra: str) -> str | None:
    """If `module` is not installed, that and the fix."""
    if importlib.util.find_spec(module):
        return None
    return f"{name} is missing; install gradwire's extra '{extra}'"


@contextmanager
def for_good() -> Iterator[None]:
    """For our own processes only: what is imported inside lives until they exit.

    Keeping the garbage collector off torch's objects saves about a second per process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
