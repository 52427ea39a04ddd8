"""Carries reports from the other hosts to rank 0's host, through the job's own store.

Each other `watch` adds its name to the key `senders`, and then sets the keys NAME/0, NAME/1 and so
on. The `watch` of rank 0 reads and deletes those, and shows in the key `receiver` that it is alive.
"""

import contextlib
import secrets
import time
from collections import Counter, deque

import msgspec

from gradwire.watch.messages import Report
from gradwire.watch.store_client import LARGEST_VALUE, StoreClient

# These bound what waits in this process, and what waits in the store if nobody reads it.
_MOST_UNSENT_BYTES, _MOST_UNREAD_KEYS = 64 * 2**20, 256
_POLL_SECONDS, _RETRY_SECONDS, _RECEIVER_SILENCE_SECONDS = 0.1, 1, 4
_decode = msgspec.json.Decoder(Report).decode_lines


class Relay:
    """Sends this host's reports, or on rank 0's host receives the others'. It never raises."""

    def __init__(self) -> None:
        self._store: StoreClient | None = None
        self._place: tuple[tuple[str, int], str] | None = None
        self._retry_at = self._poll_at = 0.0
        self._name, self._sent = "", 0
        # Each encoded report, and whether it has steps.
        self._unsent: deque[tuple[bytes, bool]] = deque()
        self._unsent_bytes = 0
        self._read: Counter[str] = Counter()
        self._receiver_state, self._receiver_heard = b"", -float("inf")
        # The exit status with which rank 0's host has asked all hosts to end the job, if it has.
        self.stop_status: int | None = None

    @property
    def has_receiver(self) -> bool:
        """Returns whether rank 0's host was reading this one's reports a moment ago."""
        return time.monotonic() < self._receiver_heard + _RECEIVER_SILENCE_SECONDS

    @property
    def has_delivered(self) -> bool:
        """Returns whether there has been a receiver, and every step has gone to the store."""
        return bool(self._receiver_state) and not any(has_steps for _, has_steps in self._unsent)

    def connect(self, address: tuple[str, int], attempt: str) -> None:
        """Connects to the store of this attempt of the job, unless that was tried just now."""
        if self._place != (address, attempt):
            self.close()
            self._place, self._retry_at = (address, attempt), 0
        if self._store is None and time.monotonic() >= self._retry_at:
            with contextlib.suppress(OSError, UnicodeError):
                self._store = StoreClient(address, f"gradwire-watch/{attempt}")
            self._name, self._retry_at = "", time.monotonic() + _RETRY_SECONDS

    def send(self, reports: list[Report]) -> None:
        """Queues reports for rank 0's host, and sends all that the store can take."""
        for report in reports:
            if len(line := msgspec.json.encode(report) + b"\n") <= LARGEST_VALUE:
                self._unsent.append((line, bool(report.steps)))
                self._unsent_bytes += len(line)
        while self._unsent_bytes > _MOST_UNSENT_BYTES:
            self._unsent_bytes -= len(self._unsent.popleft()[0])
        try:
            if self._store:
                self._send(self._store)
        except OSError:
            self.close()

    def _send(self, store: StoreClient) -> None:
        if not self._name:
            self._name, self._sent = secrets.token_hex(8), 0
            store.append("senders", f"{self._name} ".encode())
        if (state := store.get("receiver")) and state != self._receiver_state:
            self._receiver_state, self._receiver_heard = state, time.monotonic()
            status = state.partition(b" ")[2]
            self.stop_status = int(status) if status.isdigit() else None
        while self._unsent and not store.has(f"{self._name}/{self._sent - _MOST_UNREAD_KEYS}"):
            batch = bytearray()
            while self._unsent and len(batch) + len(self._unsent[0][0]) <= LARGEST_VALUE:
                batch += self._unsent.popleft()[0]
            self._unsent_bytes -= len(batch)
            store.set(f"{self._name}/{self._sent}", bytes(batch))
            self._sent += 1

    def receive(self, stop_status: int | None = None) -> list[Report]:
        """Returns the other hosts' new reports. With `stop_status`, has them end the job."""
        reports: list[Report] = []
        if self._store is None or (time.monotonic() < self._poll_at and stop_status is None):
            return reports
        self._poll_at = time.monotonic() + _POLL_SECONDS
        try:
            state = f"{time.monotonic()} {'' if stop_status is None else stop_status}"
            self._store.set("receiver", state.encode())
            for name in (self._store.get("senders") or b"").decode(errors="replace").split():
                while batch := self._store.get(key := f"{name}/{self._read[name]}"):
                    self._store.delete(key)
                    self._read[name] += 1
                    with contextlib.suppress(msgspec.DecodeError):  # from another release
                        reports += _decode(batch) if name != self._name else []
        except OSError:
            self.close()
        return reports

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._store, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
