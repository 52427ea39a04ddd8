"""How ranks that share nothing but a store find each other, and pass a descriptor.

Every rank binds an abstract Unix socket with a random name. Such a socket can be reached only
from the same kernel and network namespace, so reaching it proves that two ranks can share
memory. It has no file, so nothing can be left behind.
"""

import array
import errno
import os
import secrets
import socket
import struct
import time
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from gradwire.comm.base import Group
from gradwire.errors import RankError, WaitTimeoutError
from gradwire.system.cgroup import read
from gradwire.units import ranks_text

T = TypeVar("T")

_CREDENTIALS = struct.Struct("iII")


class _Card(msgspec.Struct):
    address: str
    token: bytes
    # Never grounds for sharing memory. It only tells a dead neighbour from a distant rank.
    place: str


def _place() -> str:
    try:
        network = Path("/proc/self/ns/net").readlink()
    except OSError:
        return secrets.token_hex()
    return f"{socket.gethostname()} {read(Path('/proc/sys/kernel/random/boot_id'))} {network}"


class Meeting:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._round = 0
        self._cards: dict[int, _Card] = {}
        self._card = _Card(f"\0gradwire-{secrets.token_hex(16)}", secrets.token_bytes(), _place())
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def __enter__(self) -> Self:
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(self._card.address)
            self._cards = dict(enumerate(self.exchange(self._card, _Card)))
        except BaseException:
            self._socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def exchange(self, value: T, kind: type[T]) -> list[T]:
        """Every rank's value, in rank order."""
        group, store = self._group, self._group.store
        keys = [f"{self._round}/{rank}" for rank in range(group.size)]
        self._round += 1
        store.set(keys[group.rank], msgspec.msgpack.encode(value))  # type: ignore[arg-type]
        start = checked = time.monotonic()
        while not store.check(keys):
            now = time.monotonic()
            if now - checked > 0.25:
                checked = now
                self._check_absent(keys, overdue=now - start > group.timeout)
            time.sleep(min(0.02, 0.001 + (now - start) / 10))
        return [msgspec.msgpack.decode(data, type=kind) for data in store.multi_get(keys)]

    def _check_absent(self, keys: list[str], overdue: bool) -> None:
        store = self._group.store
        for rank in range(len(keys)):
            if rank not in self._cards and store.check([f"0/{rank}"]):
                self._cards[rank] = msgspec.msgpack.decode(store.get(f"0/{rank}"), type=_Card)
        neighbours = [rank for rank, card in self._cards.items() if card.place == self._card.place]
        gone = [rank for rank in neighbours if self._refuses(rank)]
        # A rank that has finished closes its socket too, but only once all have answered.
        if store.check(keys):
            return
        if store.check(["failure"]):
            late, text = msgspec.msgpack.decode(store.get("failure"))
        elif gone:
            late, text = False, f"setting up the group: {ranks_text(gone)} died"
        elif overdue and (absent := [r for r, key in enumerate(keys) if not store.check([key])]):
            late = True
            text = (
                f"setting up the group waited {self._group.timeout:g} s for {ranks_text(absent)}; "
                "check that every rank was started, or raise the timeout"
            )
        else:
            return
        # Left for the others, who would otherwise blame this rank for leaving.
        store.set("failure", msgspec.msgpack.encode((late, text)))  # type: ignore[arg-type]
        raise WaitTimeoutError(text) if late else RankError(text)

    def _knock(self, rank: int) -> int:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(self._cards[rank].address)

    def _refuses(self, rank: int) -> bool:
        return self._knock(rank) == errno.ECONNREFUSED

    def first_neighbour(self) -> int:
        """The lowest rank that this one can reach, which may be itself."""
        own = self._group.rank
        return next((rank for rank in range(own) if self._knock(rank) == 0), own)

    def give(self, fd: int, rank: int) -> None:
        """Queues `fd` for `rank`. Its name has been bound since before anyone could learn it."""
        card = self._cards[rank]
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
        self._socket.sendmsg([card.token], [rights], 0, card.address)

    def take(self) -> int:
        """The descriptor that was queued for this rank, by our own user, with our token."""
        space = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4)
        while True:
            try:
                token, extras, _, _ = self._socket.recvmsg(256, space, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                raise PermissionError("no descriptor came from a process of this user") from None
            sent = {kind: data for _, kind, data in extras}
            fds = array.array("i", sent.get(socket.SCM_RIGHTS, b""))
            _, user, _ = _CREDENTIALS.unpack(sent[socket.SCM_CREDENTIALS])
            ours = user == os.getuid() and secrets.compare_digest(token, self._card.token)
            if ours and len(fds) == 1:
                return fds[0]
            for fd in fds:
                os.close(fd)
