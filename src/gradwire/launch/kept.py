"""The launcher's side of a keeper: some commands, a private folder, and their end."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gradwire.errors import RankError
from gradwire.launch.channel import Channel, readable
from gradwire.launch.keeper import Exited, Job, Started, log_path
from gradwire.launch.pool import START_SECONDS

# A Unix socket's path holds about 100 bytes, and MPI and Ray make folders below ours.
_LONGEST_TEMP_PATH = 20


def python_module(name: str) -> list[str]:
    """-P keeps a file in the user's folder, such as random.py, from shadowing a module."""
    return [sys.executable, "-P", "-m", name]


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


class Kept:
    def __init__(self, environment: Mapping[str, str]) -> None:
        base = tempfile.gettempdir()
        short = base if len(os.fsencode(base)) <= _LONGEST_TEMP_PATH else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="gradwire-", dir=short))
        self.statuses: dict[int, int] = {}
        self.gone = False
        ours, theirs = socket.socketpair()
        ours.settimeout(START_SECONDS)
        self.channel = Channel(ours)
        with theirs:
            self._keeper = subprocess.Popen(
                [*python_module("gradwire.launch.keeper"), str(self.folder), str(os.getpid())],
                stdin=theirs.fileno(),
                env={**environment, "TMPDIR": str(self.folder)},
                start_new_session=True,
            )

    def start(self, job: Job) -> Started:
        try:
            self.channel.post(job)
            return msgspec.msgpack.decode(self.channel.receive(), type=Started)
        except (EOFError, OSError):
            raise RankError("the process that starts the ranks failed; see above") from None

    def read_exit(self) -> None:
        """Call when `channel` is readable."""
        try:
            exited = msgspec.msgpack.decode(self.channel.receive(), type=Exited)
            self.statuses[exited.index] = exited.status
        except EOFError:
            self.gone = True

    def await_exits(self, indices: set[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.gone and indices - set(self.statuses):
            if not readable([self.channel], deadline):
                return
            self.read_exit()

    def last_words(self, index: int) -> str:
        with contextlib.suppress(OSError):
            lines = log_path(self.folder, index).read_text(errors="replace").strip().splitlines()
            if lines:
                return "; its last output was:\n" + "\n".join(f"  {line}" for line in lines[-15:])
        return ""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self.channel.socket.close()
        self.gone = True
        try:
            self._keeper.wait(40)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
