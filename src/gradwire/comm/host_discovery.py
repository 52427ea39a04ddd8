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
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.system.cgroup import read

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


def _grouped(marks: Sequence[object]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for rank, mark in enumerate(marks):
        groups.setdefault(mark, []).append(rank)
    return list(groups.values())


def find_hosts(group: Group) -> list[list[int]]:
    """The ranks of each host. A collective call."""
    if sys.platform != "linux":  # nothing is shared there, so names will do
        return _grouped(StoreAllGather(group).exchange(socket.gethostname(), str))
    with HostDiscovery(group) as meeting:
        return meeting.hosts()


class HostDiscovery(StoreAllGather):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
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

    def _gone(self) -> list[int]:
        store = self._group.store
        for rank in range(self._group.size):
            if rank not in self._cards and store.check([f"0/{rank}"]):
                self._cards[rank] = msgspec.msgpack.decode(store.get(f"0/{rank}"), type=_Card)
        neighbours = [rank for rank, card in self._cards.items() if card.place == self._card.place]
        return [rank for rank in neighbours if self._knock(rank) == errno.ECONNREFUSED]

    def _knock(self, rank: int) -> int:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(self._cards[rank].address)

    def hosts(self) -> list[list[int]]:
        """Ranks belong together if the lowest rank that each can reach is the same."""
        own = self._group.rank
        lowest = next((rank for rank in range(own) if self._knock(rank) == 0), own)
        return _grouped(self.exchange(lowest, int))

    def give(self, fd: int, rank: int) -> None:
        """Queues `fd` for `rank`. Its name has been bound since before anyone could learn it."""
        card = self._cards[rank]
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
        # What is queued counts against the sending socket, so one would serve only a few hundred.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendmsg([card.token], [rights], socket.MSG_DONTWAIT, card.address)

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
