"""Runs the user's command so that it gets the same files and signals as without `watch`."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import NoReturn

from gradwire.errors import UsageError
from gradwire.system.files import read_or_empty
from gradwire.system.processes import kill_trees

_RECORDER = Path(__file__).with_name("injected")
FORWARDED_SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2")
]


def job_environment(folder: Path, last_step: int | None) -> dict[str, str]:
    """Returns this process's environment, with what makes Python load the recorder."""
    path = os.pathsep.join(filter(None, [str(_RECORDER), os.environ.get("PYTHONPATH")]))
    ours = {"GRADWIRE_WATCH": str(folder), "GRADWIRE_WATCH_STEPS": str(last_step or 0)}
    return {**os.environ, "PYTHONPATH": path, **ours}


def _start_witness() -> subprocess.Popen[bytes]:
    """Starts an idle process in our process group, in which a signal stays pending.

    A terminal or a scheduler signals the whole group, the job included, and such a signal must not
    be sent to the job again. Only a signal that the witness did not get was for `watch` alone.
    """
    return subprocess.Popen(
        ["/bin/cat"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS),
    )


class JobProcess:
    """Starts a command in this process's group, and passes on the signals that only we get."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        self._signals: deque[int] = deque()
        # Whether anyone has signalled `watch`, so that the job's end is no failure of its own.
        self.was_signalled = False
        self._witness = _start_witness()
        self._handlers = {
            number: signal.signal(number, lambda number, _: self._signals.append(number))
            for number in FORWARDED_SIGNALS
            if signal.getsignal(number) != signal.SIG_IGN  # as under nohup, which the job inherits
        }
        try:
            # mpirun and srun hand each rank open files, through which it reaches them.
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            self.close()
            raise UsageError(
                f"cannot run {command[0]}: {error.strerror}; give the command that starts your "
                "job, as in: gradwire watch -- python train.py"
            ) from None

    def poll(self) -> int | None:
        """Passes on any signal, and returns the exit status, or None while the command runs."""
        if self._signals:
            self.was_signalled = True
            time.sleep(0.05)  # a scheduler signals one process after another
            status = read_or_empty(Path(f"/proc/{self._witness.pid}/status"))
            pending = re.search(r"ShdPnd:\s+(\w+)", status)
            for number in [self._signals.popleft() for _ in range(len(self._signals))]:
                if not (pending and int(pending[1], 16) >> (number - 1) & 1):
                    self._process.send_signal(number)
            self._end_witness()
            self._witness = _start_witness()
        return self._process.poll()

    def kill(self, rank_pids: list[int]) -> None:
        """Kills the command, its descendants and these ranks, so that no handler of theirs runs."""
        kill_trees([self._process.pid, *rank_pids])
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(30)

    def wait(self) -> int:
        """Waits for the command to end, however long the job takes, and returns its status."""
        while (status := self.poll()) is None:
            time.sleep(0.1)
        return status

    def _end_witness(self) -> None:
        self._witness.kill()
        self._witness.communicate(timeout=10)

    def close(self) -> None:
        self._end_witness()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)


def exit_like(status: int) -> NoReturn:
    """Ends this process as another one ended. A negative `status` is the signal that killed it."""
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
