"""Keeps a forked child, such as a DataLoader's worker, away from its parent's groups.

A child inherits the parent's shared memory and sockets. If it used them, its calls would be paired
with those that other ranks make with the parent. If it merely held the sockets open, the other
ranks would not notice the parent's death.
"""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from gradwire.errors import UsageError


class ForkAware(Protocol):
    """Describes an object that a forked child inherits but must not use."""

    def after_fork(self) -> None:
        """Makes the child's copy refuse every call, and makes closing it do nothing."""


_protected: weakref.WeakSet[ForkAware] = weakref.WeakSet()
# The sockets that children must not keep, as their descriptors and their names in /proc.
_sockets: set[tuple[int, str]] = set()


def forked_child_error() -> UsageError:
    """Returns the error for a call that a forked child makes on its parent's group."""
    return UsageError(
        "a forked child, such as a DataLoader's worker, cannot communicate on its parent's group; "
        "make the call in the process that created the group"
    )


def protect_from_children(owner: ForkAware) -> None:
    """Has `owner.after_fork()` called in every child that this process forks."""
    _protected.add(owner)


def _open_sockets() -> set[tuple[int, str]]:
    """Returns the descriptor and the name in /proc of each socket that this process has open."""
    sockets = set()
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):  # it was closed while the folder was being read
            if (name := str(link.readlink())).startswith("socket:"):
                sockets.add((int(link.name), name))
    return sockets


@contextlib.contextmanager
def sockets_closed_in_children() -> Iterator[None]:
    """Keeps the sockets that are opened inside the block from this process's children.

    Gloo does not say which sockets are its own, so they are found by comparing before and after.
    """
    before = _open_sockets()
    yield
    after = _open_sockets()
    _sockets.intersection_update(after)
    _sockets.update(after - before)
    for descriptor, _ in after - before:
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, False)


def _after_fork_in_child() -> None:
    """Disables the child's copies of its parent's groups, and closes the sockets that they hold."""
    for owner in list(_protected):
        # The child never frees its copy. Gloo's destructor would wait for threads that were not
        # forked, and remove the sockets from the epoll set that it shares with the parent.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
        owner.after_fork()
    _protected.clear()
    if _sockets:
        # The numbers stay taken, so that nothing which remembers one can reach an unrelated file.
        with open(os.devnull, "rb") as devnull:  # noqa: PTH123
            for descriptor, _ in _sockets & _open_sockets():
                os.dup2(devnull.fileno(), descriptor, inheritable=False)
        _sockets.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
