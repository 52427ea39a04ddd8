"""Runs a small process that starts the ranks, and ends them all when the launcher disconnects.

The launcher cannot clean up after its own SIGKILL, and a parent-death signal reaches neither
mpiexec's children nor the private folder. The supervisor has a session of its own, so that Ctrl-C
reaches only the launcher, and it adopts orphans, so that none escapes.

The supervisor sends `Ready`, receives a `Job`, answers `Started`, and then sends `Exited` for each
child that ends.
"""

import contextlib
import multiprocessing
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from gradwire.launch.channel import Channel
from gradwire.launch.local.emulation import build_hosts
from gradwire.system import linux

# A Unix socket's path holds about 100 bytes, and MPI and Ray make folders below ours.
_LONGEST_TEMP_PATH = 20
_GRACE_SECONDS = 1.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

# Returns a child's exit status, or None while it runs.
Poll = Callable[[], int | None]


class Ready(msgspec.Struct):
    """Tells the launcher the supervisor's process ID and private folder."""

    pid: int
    folder: bytes


class Job(msgspec.Struct, kw_only=True):
    """Tells the supervisor which processes to start, and in which network."""

    commands: list[list[str]] = []
    # The number of ranks to start. If it is not 0, `commands` is ignored.
    ranks: int = 0
    private_network: bool = False
    # Whether to go on in the machine's own network where a private one is forbidden.
    network_optional: bool = False
    # One rate per emulated host, in bytes a second; None leaves a link unlimited.
    links: list[float | None] = []
    verbose: bool = False


class Started(msgspec.Struct, tag=True):
    """Tells the launcher whether the job's network could be set up."""

    # Why there is no private network, if one was asked for.
    network_error: str | None = None


class Exited(msgspec.Struct, tag=True):
    """Tells the launcher the exit status of a child, which is negative after a signal."""

    index: int
    status: int


def make_private_folder() -> Path:
    """Creates a temporary folder whose path is short enough to hold Unix sockets."""
    base = tempfile.gettempdir()
    short = base if len(os.fsencode(base)) <= _LONGEST_TEMP_PATH else "/tmp"
    return Path(tempfile.mkdtemp(prefix="gradwire-", dir=short))


def module_command(name: str) -> list[str]:
    """Returns the command that runs the module `name` with this Python.

    -P keeps a file in the user's folder, such as random.py, from shadowing a module.
    """
    return [sys.executable, "-P", "-m", name]


def worker_command(folder: Path) -> list[str]:
    return [*module_command("gradwire.launch.local.worker"), str(folder)]


def log_path(folder: Path, index: int) -> Path:
    return folder / f"{index}.log"


def _spawn(command: list[str], log: Path | None) -> Poll:
    """Starts `command` with its output in `log`, or on standard error if that is None."""
    with log.open("wb") if log else contextlib.nullcontext(sys.stderr) as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=linux.die_with_parent,
        ).poll


def _become_rank(channel: Channel, folder: Path, index: int, log: Path | None) -> None:
    """Runs a rank in a forked child, after resetting what it inherited from the supervisor."""
    import numpy
    import torch

    from gradwire.launch.local.worker import run_worker

    linux.die_with_parent()
    channel.socket.close()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    if log:
        with log.open("wb") as output:
            os.dup2(output.fileno(), 2)
    os.dup2(2, 1)
    # Forked ranks would otherwise all draw the same random numbers.
    torch.seed()
    numpy.random.seed()
    run_worker(folder, index)


def _fork(*arguments: object) -> Poll:
    """Forks a child that runs `_become_rank` with `arguments`."""
    process = multiprocessing.get_context("fork").Process(target=_become_rank, args=arguments)
    process.start()
    return lambda: process.exitcode


def _report_exits(channel: Channel, children: list[Poll], parent_pid: int) -> None:
    """Reports each child's exit until the launcher disconnects or dies.

    It sleeps between events, so as not to disturb the ranks.
    """
    running = dict(enumerate(children))
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A fork of the launcher can hold its end of the channel open, so the parent is checked too.
    while os.getppid() == parent_pid:
        for index, poll in list(running.items()):
            if (status := poll()) is not None:
                del running[index]
                channel.send_object(Exited(index, status))
        ready, _, _ = select.select([channel.fileno(), wakeup_read], [], [], 1.0)
        if channel.fileno() in ready:
            return
        if wakeup_read in ready:
            os.read(wakeup_read, 4096)


def _end_descendants() -> None:
    """Ends every descendant of this process, with SIGTERM first so that an mpiexec can tidy up."""
    start, terminated = time.monotonic(), set()
    while (alive := psutil.Process().children(recursive=True)) and time.monotonic() < start + 30:
        for process in alive:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > start + _GRACE_SECONDS:
                    process.kill()
                elif process.pid not in terminated:
                    terminated.add(process.pid)
                    process.terminate()
        time.sleep(0.02)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _isolate_shared_memory(folder: Path) -> None:
    """Mounts a private /dev/shm for the job, unless the job needs files that are in the real one.

    A killed MPI leaves files there, and the private one vanishes with the job.
    """
    needed = (folder, Path.cwd(), Path(sys.prefix), Path(__file__))
    if not any(path.resolve().is_relative_to("/dev/shm") for path in needed):
        with contextlib.suppress(OSError):
            linux.mount_private_memory(b"/dev/shm")


def _run_job(channel: Channel, folder: Path, parent_pid: int, forks: bool) -> None:
    """Receives a job, sets up its network, starts its processes and reports their exits."""
    job = channel.receive_object(Job)
    network_error = None
    try:
        if job.links:
            build_hosts(folder, job.links)
        elif job.private_network:
            linux.enter_private_network()
        if job.private_network:
            _isolate_shared_memory(folder)
    except OSError as error:
        network_error = error.strerror or str(error)
    channel.send_object(Started(network_error))
    if network_error and not job.network_optional:
        return
    children = []
    for index in range(job.ranks or len(job.commands)):
        log = None if job.verbose else log_path(folder, index)
        if job.ranks and forks:
            children.append(_fork(channel, folder, index, log))
        elif job.ranks:
            children.append(_spawn([*worker_command(folder), str(index)], log))
        else:
            children.append(_spawn(job.commands[index], log))
    _report_exits(channel, children, parent_pid)


def supervise(channel: Channel, parent_pid: int, forks: bool = False) -> None:
    """Runs one job for the launcher, and then ends its processes and removes its folder.

    `forks` says that torch is loaded already, so ranks are forked and not started as new programs.
    """
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(1))
    linux.adopt_orphans()
    # The launcher does not create the folder, since nobody would remove it if the launcher were
    # killed just afterwards.
    folder = make_private_folder()
    try:
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        with contextlib.suppress(EOFError, ConnectionError):
            channel.send_object(Ready(os.getpid(), bytes(folder)))
            _run_job(channel, folder, parent_pid, forks)
    finally:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    supervise(Channel(socket.socket(fileno=os.dup(0))), int(sys.argv[1]))
