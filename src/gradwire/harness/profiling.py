"""A flame graph of each rank, with native frames, from a py-spy that the rank itself starts."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradwire.errors import UnavailableError, WaitTimeoutError
from gradwire.launch.pool import Pool
from gradwire.launch.rank import Rank
from gradwire.system import linux
from gradwire.system.files import write_in_folder

# Native stacks are slow to unwind, and the rank stands still meanwhile.
_SAMPLES_PER_SECOND = 40


def find_py_spy() -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if program := shutil.which("py-spy", path=path):
        return program
    raise UnavailableError("--profile needs py-spy; install gradwire's extra 'profile'")


class _Spy:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # With no name, so that nothing is left of a rank that is killed.
        self._graph = tempfile.TemporaryFile()  # noqa: SIM115
        linux.let_children_trace()
        command = [find_py_spy(), "record", "--native", "--format=flamegraph"]
        command += [f"--pid={os.getpid()}", f"--rate={_SAMPLES_PER_SECOND}"]
        self._process = subprocess.Popen(
            [*command, f"--output=/dev/fd/{self._graph.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=(log := tempfile.TemporaryFile()),  # noqa: SIM115
            stderr=log,
            pass_fds=[self._graph.fileno()],
        )
        self._log = log
        deadline = time.monotonic() + timeout
        while "Sampling process" not in self._said():
            if self._process.poll() is not None or time.monotonic() > deadline:
                said = " ".join(self._said().split())[:200]
                self.close()
                raise UnavailableError(
                    f"py-spy cannot watch this rank ({said}); it needs Linux and the right to "
                    "ptrace (in Docker, --cap-add SYS_PTRACE), or leave out --profile"
                )
            time.sleep(0.05)

    def _said(self) -> str:
        return os.pread(self._log.fileno(), 2**16, 0).decode(errors="replace")

    def finish(self) -> bytes:
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise WaitTimeoutError("py-spy did not finish its graph; raise --timeout") from None
        return self._graph.read()

    def close(self) -> None:
        self._process.kill()
        self._process.wait(self._timeout)
        self._graph.close()
        self._log.close()


def start_profile(rank: Rank) -> None:
    rank.cached("profile", lambda: _Spy(rank.group.timeout))


def finish_profile(rank: Rank) -> bytes:
    spy: _Spy = rank.lookup("profile")
    return spy.finish()


def save_profiles(pool: Pool, folder: Path, name: str) -> None:
    """A rank that py-spy never found at work has no graph."""
    for rank, graph in enumerate(pool.call(finish_profile)):
        if graph:
            write_in_folder(folder / f"{name}-rank{rank}.svg", graph)
