"""Lets a forked child of a Ray driver exit normally.

The child inherits Ray's connections but none of its threads. On exit Ray would close the
connections, which are still the parent's, and then wait for ever or crash. So the child skips all
of Ray's clean-up, while the rest of Python's exit runs as usual.
"""

import atexit
import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

# One item for each block of `skip_ray_cleanup_in_forks` that is open.
_open_blocks: list[None] = []


@contextlib.contextmanager
def skip_ray_cleanup_in_forks() -> Iterator[None]:
    """Makes the children that are forked inside the block skip Ray's clean-up when they exit."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def _after_fork_in_child() -> None:
    if _open_blocks:
        atexit.unregister(sys.modules["ray"].shutdown)
        atexit.register(_skip_destructors)


def _skip_destructors() -> None:
    """Keeps Ray's Python and C++ destructors from running as this process exits."""
    # A reference that is never released keeps Python from destroying Ray's global objects.
    modules = [m for name, m in [*sys.modules.items()] if m and name.partition(".")[0] == "ray"]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(vars(module)) for module in modules]))
    # Ray's C++ exit handlers come after Python has finished. glibc runs the newest handler first
    # and passes it the exit status, so `_exit` ends the process before they start.
    with contextlib.suppress(AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)


os.register_at_fork(after_in_child=_after_fork_in_child)
