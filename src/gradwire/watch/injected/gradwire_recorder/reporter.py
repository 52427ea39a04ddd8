"""Sends a rank's finished steps and its state to `watch`, from a background thread.

Each message is one line of JSON with the fields of `gradwire.watch.messages.Report`.
"""

import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from . import guard
from .call_sites import site_and_role, stack_of
from .step_log import StepLog

_INTERVAL_SECONDS = 0.25
_SEND_SECONDS = 30
# How long a rank that is done gives `watch` to pass its last steps on through the job's store.
_LAST_DELIVERY_SECONDS = 2
# How long a rank waits to be ended after the last step that `--steps` allows.
_LONGEST_PAUSE_SECONDS = 60
# The file of recent calls has this many lines for each group, each of this many bytes.
_CALLS_PER_GROUP, _CALL_BYTES = 64, 256
# The signal that makes the reporter's thread write all threads' stacks. No library is known to use
# it, and it interrupts no call of the job's own threads.
_DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) and signal.SIGRTMIN + 11


class Reporter:
    """Holds a rank's connection to `watch`, and the files in which a crash loses nothing."""

    def __init__(self, folder: str, log: StepLog, process: dict[str, Any]) -> None:
        """Connects to `watch`. `process` describes the rank, and may change later on."""
        self._log, self._process = log, process
        self._lock = threading.RLock()
        self._progress, self._imported_modules = -1, 0
        # The profiles that have been saved, and not yet reported.
        self.profiles: list[str] = []
        self._group_numbers: dict[str, int] = {}
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(_SEND_SECONDS)
        self.socket.connect(f"{folder}/socket")
        files = f"{folder}/{process['id']}"
        self._calls = os.open(f"{files}.calls", os.O_WRONLY | os.O_CREAT, 0o600)
        if _DUMP_SIGNAL and signal.getsignal(_DUMP_SIGNAL) == signal.SIG_DFL:
            # This works without the GIL, which a rank that is stuck in native code may hold.
            self._stacks = Path(f"{files}.stacks").open("a")  # noqa: SIM115
            faulthandler.register(_DUMP_SIGNAL, self._stacks, all_threads=True)
            process["dump_signal"] = int(_DUMP_SIGNAL)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch-recorder", daemon=True)
        self._thread.start()
        process["reporter_thread"] = self._thread.native_id

    def record_call(self, group: str, sequence: int, op: str, what: str, site: str) -> None:
        """Writes a collective to the file of recent calls, before it has a chance to crash."""
        is_new = group not in self._group_numbers
        number = self._group_numbers.setdefault(group, len(self._group_numbers))
        if is_new:
            # Taking all of the group's space now lets recording go on if the disk fills up later.
            size = _CALLS_PER_GROUP * _CALL_BYTES
            os.pwrite(self._calls, bytes(size), number * size)
        line = f"{group}\t{sequence}\t{op}\t{what}\t{site}".encode(errors="replace")
        place = (number * _CALLS_PER_GROUP + sequence % _CALLS_PER_GROUP) * _CALL_BYTES
        os.pwrite(self._calls, line[: _CALL_BYTES - 1].ljust(_CALL_BYTES - 1) + b"\n", place)

    def _run(self) -> None:
        while guard.failure is None:
            if self._stopping.wait(_INTERVAL_SECONDS):
                return
            self.send()
        self.socket.close()

    def stop(self) -> None:
        """Ends the background thread, before Python shuts down.

        The garbage collector may free the job's tensors on any thread. If a daemon thread is doing
        that during the shutdown, the process aborts.
        """
        self._stopping.set()
        self._thread.join(_LAST_DELIVERY_SECONDS)

    @guard.guarded
    def send(self, stage: str = "") -> None:
        """Sends the finished steps and the rank's state, after moving it to a new `stage`."""
        log = self._log
        with self._lock:
            self._process["stage"] = stage or self._process["stage"]
            frame = sys._current_frames().get(log.thread)
            if site := site_and_role(frame)[0]:
                log.sampled_sites.append(site)
            # Imports before the first step can take minutes, so each module counts as progress.
            if not log.steps and any("<frozen importlib" in each[0] for each in stack_of(frame)):
                self._imported_modules = len(sys.modules)
            progress = log.progress + self._imported_modules
            report = {
                "process": self._process,
                "steps": [log.finished.popleft() for _ in range(len(log.finished))],
                "profiles": [self.profiles.pop(0) for _ in range(len(self.profiles))],
                "step_count": log.steps,
                "progress": progress,
                "blocked": log.blocked,
                "thread": log.thread,
                "site": site,
                "stack": stack_of(frame) if progress == self._progress else [],
                "awaits_reply": stage == "finished",
            }
            self._progress = progress
            del frame  # it would keep the loop's tensors alive
            # Without the flag, a job that has restored SIGPIPE would die with `watch`.
            flags = getattr(socket, "MSG_NOSIGNAL", 0)
            self.socket.sendall(json.dumps(report).encode() + b"\n", flags)

    def _await_reply(self, seconds: float) -> None:
        with contextlib.suppress(OSError, ValueError):
            poller = select.poll()
            poller.register(self.socket, select.POLLIN)
            if guard.failure is None and poller.poll(1000 * seconds):
                self.socket.recv(64)

    def finish(self, failed: bool) -> None:
        """Reports that the rank is done, while the job's store can still carry that."""
        if self._process["stage"] not in ("loading", "finished", "failed"):
            self.send("failed" if failed else "finished")
            self._await_reply(0 if failed else _LAST_DELIVERY_SECONDS)

    def pause(self) -> None:
        """Reports that the last step of `--steps` is over, and waits for `watch` to end the job."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.send("paused")
        self._await_reply(_LONGEST_PAUSE_SECONDS)
