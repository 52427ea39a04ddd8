"""Starts a supervisor and controls it from the launcher's process."""

import contextlib
import os
import shutil
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import psutil

from gradwire.errors import RankError
from gradwire.launch.channel import Channel, wait_readable
from gradwire.launch.config import START_SECONDS
from gradwire.launch.local.supervisor import Exited, Job, Ready, Started, log_path, module_command
from gradwire.system.imports import memory_limit_note


class LauncherState(msgspec.Struct):
    """Carries the launcher's environment and folder to a supervisor from the fork server."""

    environment: dict[bytes, bytes]
    working_folder: bytes


def describe_status(status: int) -> str:
    """Returns how a process ended, as in `exited with status 3`."""
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def startup_log(fork_server: str) -> Path:
    """Returns the file with what the fork server at this address printed as it loaded torch."""
    return Path(fork_server).with_suffix(".log")


def _last_output(log: Path) -> str:
    """Returns the end of an error message: the limit on memory, and what a process printed last."""
    try:
        lines = log.read_text(errors="replace").strip().splitlines()[-15:]
    except OSError:
        lines = []
    # If a library could not be loaded, the process has named the limit itself.
    note = memory_limit_note()
    limit = f"; {note}" if note and not any(note in line for line in lines) else ""
    if len(lines) > 1:
        return f"{limit}; its last output was:\n" + "\n".join(f"  {line}" for line in lines)
    return f"{limit}; its last output was: {lines[0]}" if lines else limit


@contextlib.contextmanager
def _explain_failure(fork_server: str | None = None) -> Iterator[None]:
    """Turns a lost connection to the supervisor into a RankError that quotes any known cause."""
    try:
        yield
    except (EOFError, OSError, psutil.Error):
        cause = (fork_server and _last_output(startup_log(fork_server))) or "; see above"
        raise RankError(f"the process that starts the ranks failed{cause}") from None


class SupervisorClient:
    """Starts a supervisor, has it run one job in a private `folder`, and ends both on `close`.

    `statuses` holds the exit status of each process that has ended, by its index in the job.
    """

    def __init__(self, environment: Mapping[str, str], fork_server: str | None = None) -> None:
        self.statuses: dict[int, int] = {}
        self.closed = False
        self._process: psutil.Process | None = None
        if fork_server:
            self.channel = Channel(socket.socket(socket.AF_UNIX))
        else:
            ours, theirs = socket.socketpair()
            self.channel = Channel(ours)
            with theirs:
                self._process = psutil.Popen(
                    [*module_command("gradwire.launch.local.supervisor"), str(os.getpid())],
                    stdin=theirs.fileno(),
                    env=environment,
                    start_new_session=True,
                )
        self.channel.socket.settimeout(START_SECONDS)
        try:
            with _explain_failure(fork_server):
                if fork_server:
                    self._request_supervisor(fork_server, environment)
                ready = self.channel.receive_object(Ready)
                self._process = self._process or psutil.Process(ready.pid)
        except BaseException:
            self._end_supervisor()
            raise
        self.folder = Path(os.fsdecode(ready.folder))

    def _request_supervisor(self, fork_server: str, environment: Mapping[str, str]) -> None:
        """Asks the fork server at this address to fork a supervisor."""
        self.channel.socket.connect(fork_server)
        raw = {os.fsencode(name): os.fsencode(text) for name, text in environment.items()}
        self.channel.send_object(LauncherState(raw, bytes(Path.cwd())))

    def start(self, job: Job) -> Started:
        with _explain_failure():
            self.channel.send_object(job)
            return self.channel.receive_object(Started)

    def read_exit(self) -> None:
        """Records the next exit in `statuses`. Call it only when `channel` is readable."""
        try:
            exited = self.channel.receive_object(Exited)
            self.statuses[exited.index] = exited.status
        except EOFError:
            self.closed = True

    def await_exits(self, indices: set[int], seconds: float) -> None:
        """Waits up to `seconds` for the processes with these indices to end."""
        deadline = time.monotonic() + seconds
        while not self.closed and indices - set(self.statuses):
            if not wait_readable([self.channel], deadline):
                return
            self.read_exit()

    def describe_output(self, index: int) -> str:
        """Returns the end of an error message, which quotes what a process printed last."""
        return _last_output(log_path(self.folder, index))

    def _end_supervisor(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        self.channel.socket.close()
        self.closed = True
        if self._process:
            for stuck in psutil.wait_procs([self._process], 40)[1]:
                stuck.kill()

    def close(self) -> None:
        self._end_supervisor()
        # The supervisor removes the folder itself, unless it was killed.
        shutil.rmtree(self.folder, ignore_errors=True)
