"""Loading large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
