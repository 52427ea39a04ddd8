"""Receives the reports of this host's ranks, and looks into any rank that makes no progress."""

import contextlib
import ctypes
import re
import selectors
import socket
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import psutil
from msgspec.structs import replace

from gradwire.errors import UsageError
from gradwire.system.files import read_or_empty
from gradwire.watch.messages import Call, Frame, Report

# A rank is looked into once it has made no progress, or sent no report, for this long.
QUIET_SECONDS = 1.0
_decode = msgspec.json.Decoder(Report).decode


@dataclass
class _Connection:
    """Holds what has arrived from one process."""

    received: bytearray = field(default_factory=bytearray)
    latest: Report | None = None
    heard: float = 0
    progressed: float = 0
    owed_reply: bool = False
    # For how many checks in a row it has sent nothing and started no collective.
    silent_checks: int = 0
    # The collectives that it had started at the last of those checks.
    calls: list[Call] = field(default_factory=list)


def _parse_dump(text: str, thread: int) -> list[Frame]:
    """Returns one thread's stack from the text that `faulthandler` writes."""
    dump = text.rpartition(f"0x{thread:016x} (most recent call first):\n")[2].partition("\n\n")[0]
    return [
        Frame(file, int(line), function, not re.search(r"/lib/python|-packages/|^<", file))
        for file, line, function in re.findall(r'(?m)^  File "(.*)", line (\d+) in (.*)$', dump)
        if "gradwire_recorder" not in file
    ]


def _add_profile(report: Report, file: Path) -> None:
    """Adds a profile's steps and device totals to its rank's report, and removes the file."""
    from gradwire.importers.profiler.steps import keep_sends_apart, read_rank_trace
    from gradwire.importers.sources import open_sources

    try:
        (trace,) = map(read_rank_trace, open_sources(file, is_named=True))
    except UsageError as error:
        warnings.warn(f"a profile of the job was dropped: {error}", stacklevel=1)
        return
    finally:
        file.unlink(missing_ok=True)
    # Without the GPU's events, as where CUPTI is not allowed, it has only the times of launches.
    if trace.boundary == "profiler" and (trace.device or not report.process.on_gpu):
        for step in trace.steps:
            step.rank = report.process.rank
            keep_sends_apart(step)
        report.steps += trace.steps
        totals = trace.device or {}
        report.device = {name: report.device.get(name, 0) + each for name, each in totals.items()}


class LocalRanks:
    """Listens on a Unix socket in `folder`, where ranks also keep their recent calls."""

    def __init__(self, folder: Path, hang_after: float) -> None:
        self._folder = folder
        # A silent rank's stacks must be dumped before a hang is diagnosed, which is after
        # `hang_after`, or from 10 s on if the user interrupts the job.
        self._checks_before_dump = min(max(int(hang_after / 2 / QUIET_SECONDS), 2), 8)
        self._listener = socket.create_server(
            str(folder / "socket"),
            family=socket.AF_UNIX,
            backlog=1024,
        )
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._connections: dict[socket.socket, _Connection] = {}

    @property
    def pids(self) -> list[int]:
        """Returns the process IDs of the ranks that are still connected."""
        return [each.latest.process.pid for each in self._connections.values() if each.latest]

    def receive(self, seconds: float) -> list[Report]:
        """Returns the reports that arrive within `seconds`, and some on ranks that send none."""
        reports = []
        for key, _ in self._selector.select(seconds):
            if key.fileobj is self._listener:
                peer = self._listener.accept()[0]
                self._connections[peer] = _Connection()
                self._selector.register(peer, selectors.EVENT_READ)
            else:
                assert isinstance(key.fileobj, socket.socket)
                reports += self._read(key.fileobj)
        for connection in self._connections.values():
            if connection.latest and time.monotonic() > connection.heard + QUIET_SECONDS:
                connection.heard = time.monotonic()
                reports.append(self._report_on_silent(connection, connection.latest))
        return reports

    def _read(self, peer: socket.socket) -> list[Report]:
        connection, data = self._connections[peer], b""
        with contextlib.suppress(OSError):
            data = peer.recv(2**22)
        if not data:
            self._selector.unregister(peer)
            peer.close()
            latest = self._connections.pop(peer).latest
            return [self._with_calls(replace(latest, steps=[], status="ended"))] if latest else []
        connection.received += data
        connection.silent_checks = 0
        if b"\n" not in data:
            return []
        *lines, connection.received = connection.received.split(b"\n")
        reports, now = [], time.monotonic()
        for line in lines:
            try:
                # A file's name may not be valid UTF-8, which JSON would carry as a lone surrogate.
                report = _decode(re.sub(rb"(?<!\\ud[89ab]..)\\udc[89a-f].", b"?", line))
            except msgspec.DecodeError as error:
                warnings.warn(f"a report of the recorder was dropped: {error}", stacklevel=1)
                continue
            report.device = connection.latest.device if connection.latest else {}
            while report.profiles:
                _add_profile(report, self._folder / Path(report.profiles.pop(0)).name)
            if not connection.latest or connection.latest.progress != report.progress:
                connection.progressed = now
            is_quiet = now > connection.progressed + QUIET_SECONDS / 2
            connection.latest, connection.heard = report, now
            connection.owed_reply |= report.awaits_reply
            reports.append(self._with_calls(report) if is_quiet or report.is_done else report)
        return reports

    def _with_calls(self, report: Report) -> Report:
        """Adds the collectives that the rank started last, in the order of their numbers."""
        lines = read_or_empty(self._folder / f"{report.process.id}.calls").splitlines()
        rows = [line.strip("\0 ").split("\t") for line in lines]
        calls = [
            Call(row[0], int(row[1]), *[*row[2:], "", ""][:3])
            for row in rows
            if len(row) > 2 and row[1].isdecimal()
        ]
        return replace(report, calls=sorted(calls))

    def _report_on_silent(self, connection: _Connection, latest: Report) -> Report:
        """Returns the state of a rank that has stopped reporting: it is stopped, or has the GIL."""
        # `blocked` is out of date, since the rank may have left that collective. A rank that still
        # waits in one releases the GIL, and so goes on reporting.
        process, report = latest.process, self._with_calls(replace(latest, steps=[], blocked=False))
        with contextlib.suppress(psutil.Error):
            stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            if psutil.Process(process.pid).status() in stopped:
                connection.silent_checks = 0
                return replace(report, status="stopped")
        has_called, connection.calls = report.calls != connection.calls, report.calls
        connection.silent_checks = 1 if has_called else connection.silent_checks + 1
        # faulthandler reads frames without the GIL, and can crash a rank that is running Python. A
        # short silence may only be a busy machine, so the dump waits for a long silence.
        if connection.silent_checks < self._checks_before_dump:
            return replace(report, status="silent")
        is_due = connection.silent_checks == self._checks_before_dump
        file = self._folder / f"{process.id}.stacks"
        # Python removes the signal's handler as it exits, and the signal would then kill it.
        if is_due and process.dump_signal and process.reporter_thread and not latest.is_done:
            file.write_bytes(b"")
            with contextlib.suppress(AttributeError):  # glibc has had this call since 2.30
                ctypes.CDLL(None).tgkill(process.pid, process.reporter_thread, process.dump_signal)
                time.sleep(0.05)
        stack = _parse_dump(read_or_empty(file), latest.thread)
        sites = [f"{Path(frame.file).name}:{frame.line}" for frame in stack if frame.is_user]
        site = next(iter(sites), report.site)
        return replace(report, status="silent", stack=stack or report.stack, site=site)

    def release(self) -> None:
        """Tells the ranks that have finished that their last steps have been passed on."""
        for peer, connection in self._connections.items():
            if connection.owed_reply:
                connection.owed_reply = False
                with contextlib.suppress(OSError):
                    peer.send(b"\n")

    def resume(self, process_id: str) -> None:
        """Lets a process go on that has paused for `--steps`."""
        for peer, connection in self._connections.items():
            if connection.latest and connection.latest.process.id == process_id:
                with contextlib.suppress(OSError):
                    peer.send(b"\n", socket.MSG_DONTWAIT)

    def close(self) -> None:
        for peer in (*self._connections, self._listener):
            peer.close()
        self._selector.close()
