"""Wraps the Linux system calls that some Pythons do not."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS = 0x20000
_MS_REC_SLAVE = 0x4000 | 0x80000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_MFD_CLOEXEC = 1


def _call_libc(name: str, *args: int | bytes) -> int:
    """Calls a function of the C library, and raises OSError if it fails."""
    if sys.platform != "linux":
        raise OSError("this system is not Linux")
    values = [ctypes.c_ulong(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def create_memfd(name: str) -> int:
    """Returns the descriptor of a new file that lives only in memory.

    Pythons that were built for an old C library, as conda's are, have no `os.memfd_create`.
    """
    return _call_libc("memfd_create", name.encode(), _MFD_CLOEXEC)


def die_with_parent() -> None:
    """Has the kernel kill this process when its parent ends. It does nothing outside Linux."""
    if sys.platform == "linux":
        _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends."""
    if sys.platform == "linux":
        _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def let_children_trace() -> None:
    """Allows this process's descendants to trace it, as a profiler needs to.

    Under the Yama security module only ancestors may. Without Yama, there is nothing to allow.
    """
    with contextlib.suppress(OSError):
        _call_libc("prctl", _PR_SET_PTRACER, os.getpid(), 0, 0, 0)


def mount_private_memory(folder: bytes) -> None:
    """Puts an empty tmpfs over `folder`, for this process and its children alone."""
    _call_libc("unshare", _CLONE_NEWNS)
    _call_libc("mount", b"none", b"/", 0, _MS_REC_SLAVE, 0)
    _call_libc("mount", b"tmpfs", folder, b"tmpfs", 0, 0)


def reset_peak_memory() -> bool:
    """Returns freed memory to the system, and restarts the count of `peak_memory`.

    The result is False where the system does not allow that.
    """
    with contextlib.suppress(AttributeError):  # glibc alone has it
        ctypes.CDLL(None).malloc_trim(0)
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def peak_memory() -> int:
    """Returns the most resident bytes that this process has had since the last reset."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def join_network(namespace: int) -> None:
    """Moves the calling thread into the network namespace with this file descriptor."""
    _call_libc("setns", namespace, _CLONE_NEWNET)


def enter_private_network(as_root: bool = False) -> None:
    """Moves this single-threaded process into a network that holds only loopback.

    With `as_root` an ordinary user is root there, so that the programs it runs can build links.
    """
    try:
        _call_libc("unshare", _CLONE_NEWNET)
    except PermissionError:
        user, group = os.getuid(), os.getgid()
        _call_libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{0 if as_root else user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{0 if as_root else group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
