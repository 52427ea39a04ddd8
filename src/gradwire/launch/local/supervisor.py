"""A small process between the launcher and the ranks, which ends them all when it is cut off.

The launcher cannot clean up after its own SIGKILL, and a parent-death signal reaches neither
mpiexec's children nor the private folder. The supervisor has a session of its own, so that Ctrl-C
reaches only the launcher, and it adopts orphans, so that none escapes.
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
_STOPS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

# Gives a child's exit status, once it has one.
Poll = Callable[[], int | None]


class Ready(msgspec.Struct):
    pid: int
    folder: bytes


class Job(msgspec.Struct, kw_only=True):
    commands: list[list[str]] = []
    # Or how many ranks to start.
    ranks: int = 0
    private_network: bool = False
    # Whether to go on in the machine's own network where a private one is forbidden.
    network_optional: bool = False
    # One rate per emulated host, in bytes a second; None leaves a link unshaped.
    links: list[float | None] = []
    verbose: bool = False


class Started(msgspec.Struct, tag=True):
    # Why there is no private network, if one was asked for.
    forbidden: str | None = None


class Exited(msgspec.Struct, tag=True):
    index: int
    status: int


def private_folder() -> Path:
    base = tempfile.gettempdir()
    short = base if len(os.fsencode(base)) <= _LONGEST_TEMP_PATH else "/tmp"
    return Path(tempfile.mkdtemp(prefix="gradwire-", dir=short))


def python_module(name: str) -> list[str]:
    """-P keeps a file in the user's folder, such as random.py, from shadowing a module."""
    return [sys.executable, "-P", "-m", name]


def worker_command(folder: Path) -> list[str]:
    return [*python_module("gradwire.launch.local.worker"), str(folder)]


def log_path(folder: Path, index: int) -> Path:
    return folder / f"{index}.log"


def _spawn(command: list[str], log: Path | None) -> Poll:
    with log.open("wb") if log else contextlib.nullcontext(sys.stderr) as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=linux.die_with_parent,
        ).poll


def _become_rank(channel: Channel, folder: Path, index: int, log: Path | None) -> None:
    import numpy
    import torch

    from gradwire.launch.local.worker import work

    linux.die_with_parent()
    channel.socket.close()
    for number in _STOPS:
        signal.signal(number, signal.SIG_DFL)
    if log:
        with log.open("wb") as output:
            os.dup2(output.fileno(), 2)
    os.dup2(2, 1)
    # Each would otherwise draw the same numbers.
    torch.seed()
    numpy.random.seed()
    work(folder, index)


def _fork(*arguments: object) -> Poll:
    process = multiprocessing.get_context("fork").Process(target=_become_rank, args=arguments)
    process.start()
    return lambda: process.exitcode


def _watch(channel: Channel, children: list[Poll], launcher: int) -> None:
    """Reports exits until the launcher hangs up. It sleeps, so as not to disturb the ranks."""
    running = dict(enumerate(children))
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    # A fork of the launcher can hold its end of the channel open, so the parent is checked too.
    while os.getppid() == launcher:
        for index, poll in list(running.items()):
            if (status := poll()) is not None:
                del running[index]
                channel.post(Exited(index, status))
        ready, _, _ = select.select([channel.fileno(), woken], [], [], 1.0)
        if channel.fileno() in ready:
            return
        if woken in ready:
            os.read(woken, 4096)


def _end_descendants() -> None:
    """SIGTERM comes first, so that an mpiexec can tidy up."""
    start, warned = time.monotonic(), set()
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() < start + 30:
        for process in left:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > start + _GRACE_SECONDS:
                    process.kill()
                elif process.pid not in warned:
                    warned.add(process.pid)
                    process.terminate()
        time.sleep(0.02)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _hide_shared_files(folder: Path) -> None:
    """A killed MPI leaves files in /dev/shm, so it gets one of its own, which ends with it."""
    needed = (folder, Path.cwd(), Path(sys.prefix), Path(__file__))
    if not any(path.resolve().is_relative_to("/dev/shm") for path in needed):
        with contextlib.suppress(OSError):
            linux.mount_private_memory(b"/dev/shm")


def _run(channel: Channel, folder: Path, launcher: int, forks: bool) -> None:
    job = msgspec.msgpack.decode(channel.receive(), type=Job)
    forbidden = None
    try:
        if job.links:
            build_hosts(folder, job.links)
        elif job.private_network:
            linux.enter_private_network()
        if job.private_network:
            _hide_shared_files(folder)
    except OSError as error:
        forbidden = error.strerror or str(error)
    channel.post(Started(forbidden))
    if forbidden and not job.network_optional:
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
    _watch(channel, children, launcher)


def keep(channel: Channel, parent: int, forks: bool = False) -> None:
    """It `forks` its ranks if it has torch loaded already."""
    for number in _STOPS:
        signal.signal(number, lambda *_: sys.exit(1))
    linux.adopt_orphans()
    # Made here, as nobody would remove one that a launcher had made just before it was killed.
    folder = private_folder()
    try:
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        with contextlib.suppress(EOFError, ConnectionError):
            channel.post(Ready(os.getpid(), bytes(folder)))
            _run(channel, folder, parent, forks)
    finally:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)
        _end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    keep(Channel(socket.socket(fileno=os.dup(0))), int(sys.argv[1]))
