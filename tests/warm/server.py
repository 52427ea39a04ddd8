"""Forks a process for each client, which takes that client's place."""

import atexit
import contextlib
import ctypes
import fcntl
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from gradwire.launch.local.supervisor import _end_descendants
from gradwire.system.imports import freeze_gc
from gradwire.system.linux import _call_libc, adopt_orphans, die_with_parent

# Not Ray or mpi4py, which read their settings as they load.
LOADED = [
    "torch._dynamo", "torch.distributed.run", "pytest", "gradwire.cli.main", "gradwire.harness.run",
    "gradwire.benchmarks.survey.stages", "gradwire.benchmarks.tune.search", "pydantic.main",
    "requests", "yaml", "click", "filelock", "google.protobuf.descriptor_pool", "pandas",
    "scipy.special", "hypothesis", "aiohttp.web", "matplotlib.figure", "torch.distributed.optim",
    "gradwire.launch.local.worker", "gradwire.comm.backends.gloo",
]  # fmt: skip


def pidfd_open(pid):
    """Makes the system call by its number, since conda's Pythons have no `os.pidfd_open`."""
    return _call_libc("syscall", 434, pid, 0)


def watch(child, connection, client):
    """Returns when whatever the child has left running should end."""
    leaders = [pidfd_open(os.getppid())]
    with contextlib.suppress(OSError):  # a session can outlive its leader
        leaders.append(pidfd_open(os.getsid(client)))
    connection.send(b"%d" % child)
    if connection in select.select([connection, pidfd_open(child)], [], [])[0]:
        os.kill(child, signal.SIGKILL)  # as the client was
        return
    connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if psutil.Process().children():  # the daemons of `ray start` last as long as its supervisor
        select.select(leaders, [], [])


def serve(listener):
    """Returns only in a forked process."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection = listener.accept()[0]
        if not os.fork():
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, files, _, _ = socket.recv_fds(connection, 2**20, 200)
    if not message:  # the client has been killed already
        os._exit(0)
    request = marshal.loads(message)
    adopt_orphans()
    if child := os.fork():
        for file in files:
            os.close(file)
        with contextlib.suppress(OSError):
            watch(child, connection, request[0])
        _end_descendants()
        os._exit(0)
    connection.close()
    return *request, files


def take_place_of(client, environment, numbers, files):
    for kind in ("user", "mnt", "net"):
        theirs = Path(f"/proc/{client}/ns/{kind}")
        if theirs.readlink() != Path(f"/proc/self/ns/{kind}").readlink():
            with theirs.open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, kind
    die_with_parent()
    if os.getsid(client) == client:
        os.setsid()
    os.chdir(Path(f"/proc/{client}/cwd").readlink())
    os.sched_setaffinity(0, os.sched_getaffinity(client))
    aside = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*numbers, *files) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(aside, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    own, real = os.getpid(), os.getppid
    os.getppid = lambda: psutil.Process(client).ppid() if os.getpid() == own else real()
    os.execv = restart


def restart(program, arguments, execv=os.execv):
    """A fork_server stays as it is, since forking again would give the same process."""
    if "gradwire.launch.local.fork_server" not in arguments:
        execv(program, arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)


def run_as_python(arguments):
    sys.executable, *words = sys.orig_argv = arguments
    flags = []
    while words[0] in ("-P", "-u", "-B", "-s"):
        flags.append(words.pop(0))
    sys.stdout, sys.stderr = (os.fdopen(file, "w", 1, closefd=False) for file in (1, 2))
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    with contextlib.suppress(ModuleNotFoundError):
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    if "-P" not in flags:
        sys.path.insert(0, "" if words[0] in ("-m", "-c") else str(Path(words[0]).resolve().parent))
    if words[0] == "-m":
        sys.argv = words[1:]
        loaded = sys.modules.pop(words[1], None)  # noqa: F841  (kept alive for those that use it)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        runpy.run_path(words[0], run_name="__main__")


def leave(status):
    """As Python does, but for the teardown of torch, which takes most of a second."""
    if "mpi4py.MPI" in sys.modules or not isinstance(status, int | None):
        sys.exit(status)
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status or 0)


if __name__ == "__main__":
    die_with_parent()
    with freeze_gc():
        for module in LOADED:
            importlib.import_module(module)
    client, arguments, environment, numbers, files = serve(socket.socket(fileno=os.dup(0)))
    try:
        take_place_of(client, environment, numbers, files)
    except (FileNotFoundError, ProcessLookupError):  # it has been killed already
        os._exit(1)
    try:
        run_as_python(arguments)
    except SystemExit as stop:
        leave(stop.code)
    leave(0)
