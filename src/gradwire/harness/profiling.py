"""Records a flame graph of each rank, with native frames, by a py-spy that the rank starts."""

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

# Native stacks are slow to unwind, and the rank is paused meanwhile.
_SAMPLES_PER_SECOND = 40


def find_py_spy() -> str:
    """Returns the path of py-spy, from beside this Python or from PATH. Raises if there is none."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if program := shutil.which("py-spy", path=path):
        return program
    raise UnavailableError("--profile needs py-spy; install gradwire's extra 'profile'")


class _PySpy:
    """Runs py-spy on the current process. The constructor returns once py-spy is sampling."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The files have no names, so that a rank that is killed leaves nothing behind.
        self._graph = tempfile.TemporaryFile()  # noqa: SIM115
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        linux.let_children_trace()
        command = [find_py_spy(), "record", "--native", "--format=flamegraph"]
        command += [f"--pid={os.getpid()}", f"--rate={_SAMPLES_PER_SECOND}"]
        self._process = subprocess.Popen(
            [*command, f"--output=/dev/fd/{self._graph.fileno()}"],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[self._graph.fileno()],
        )
        deadline = time.monotonic() + timeout
        while "Sampling process" not in self._output():
            if self._process.poll() is not None or time.monotonic() > deadline:
                output = " ".join(self._output().split())[:200]
                self.close()
                raise UnavailableError(
                    f"py-spy cannot watch this rank ({output}); it needs Linux and the right to "
                    "ptrace (in Docker, --cap-add SYS_PTRACE), or leave out --profile"
                )
            time.sleep(0.05)

    def _output(self) -> str:
        return os.pread(self._log.fileno(), 2**16, 0).decode(errors="replace")

    def finish(self) -> bytes:
        """Stops sampling, and returns the flame graph as SVG."""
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
    """Starts profiling this rank. py-spy ends with the rank at the latest."""
    rank.cached("profile", lambda: _PySpy(rank.group.timeout))


def finish_profile(rank: Rank) -> bytes:
    """Stops profiling this rank, and returns its flame graph."""
    spy: _PySpy = rank.lookup("profile")
    return spy.finish()


def save_profiles(pool: Pool, prefix: Path) -> None:
    """Writes each rank's flame graph. A rank that py-spy never saw active has none."""
    for rank, graph in enumerate(pool.call(finish_profile)):
        if graph:
            write_in_folder(Path(f"{prefix}-rank{rank}.svg"), graph)
