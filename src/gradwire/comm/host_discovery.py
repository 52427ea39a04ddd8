"""Finds out which ranks share a host, and passes file descriptors between them.

The ranks need only a store in common. Every rank binds an abstract Unix socket with a random name.
Such a socket can be reached only from the same kernel and network namespace, so reaching it proves
that two ranks can share memory. It has no file, so nothing can be left behind.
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
from gradwire.system.files import read_or_empty

_CREDENTIALS = struct.Struct("iII")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Endpoint(msgspec.Struct):
    """Holds a rank's socket address, and the token that a sender has to show."""

    address: str
    token: bytes
    # An equal ID does not prove that memory can be shared. It only tells a dead rank on this host
    # from a rank on another host, since the socket of neither can be reached.
    host_id: str


def _host_id() -> str:
    """Returns a text that identifies this process's kernel and network namespace."""
    try:
        network = Path("/proc/self/ns/net").readlink()
    except OSError:
        return secrets.token_hex()
    return f"{socket.gethostname()} {read_or_empty(_BOOT_ID)} {network}"


def _group_ranks_by(keys: Sequence[object]) -> list[list[int]]:
    """Returns the lists of ranks whose keys are equal. `keys` has one for each rank."""
    groups: dict[object, list[int]] = {}
    for rank, key in enumerate(keys):
        groups.setdefault(key, []).append(rank)
    return list(groups.values())


def find_hosts(group: Group) -> list[list[int]]:
    """Returns the ranks of each host. All ranks must call it."""
    if sys.platform != "linux":  # no memory is shared there, so host names are enough
        return _group_ranks_by(StoreAllGather(group).exchange(socket.gethostname(), str))
    with HostDiscovery(group) as discovery:
        return discovery.hosts()


class HostDiscovery(StoreAllGather):
    """Binds this rank's socket and learns the others'. All ranks must enter it together."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._endpoints: dict[int, _Endpoint] = {}
        address = f"\0gradwire-{secrets.token_hex(16)}"
        self._endpoint = _Endpoint(address, secrets.token_bytes(), _host_id())
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)

    def __enter__(self) -> Self:
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self._socket.bind(self._endpoint.address)
            self._endpoints = dict(enumerate(self.exchange(self._endpoint, _Endpoint)))
        except BaseException:
            self._socket.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def _dead_ranks(self) -> list[int]:
        """Returns the ranks of this host whose sockets have closed."""
        store, known = self._group.store, self._endpoints
        for rank in range(self._group.size):
            if rank not in known and store.check([f"0/{rank}"]):
                known[rank] = msgspec.msgpack.decode(store.get(f"0/{rank}"), type=_Endpoint)
        neighbours = [rank for rank in known if known[rank].host_id == self._endpoint.host_id]
        return [rank for rank in neighbours if self._probe(rank) == errno.ECONNREFUSED]

    def _probe(self, rank: int) -> int:
        """Tries to connect to the socket of `rank`, and returns the errno, or 0 on success."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(self._endpoints[rank].address)

    def hosts(self) -> list[list[int]]:
        """Returns the ranks of each host. All ranks must call it.

        Ranks belong together if the lowest rank that each can reach is the same.
        """
        own = self._group.rank
        lowest = next((rank for rank in range(own) if self._probe(rank) == 0), own)
        return _group_ranks_by(self.exchange(lowest, int))

    def send_fd(self, fd: int, rank: int) -> None:
        """Queues `fd` on the socket of `rank`, which was bound before its name was published."""
        endpoint = self._endpoints[rank]
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
        # What is queued counts against the sending socket, so one would serve only a few hundred.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendmsg([endpoint.token], [rights], socket.MSG_DONTWAIT, endpoint.address)

    def receive_fd(self) -> int:
        """Returns the descriptor that a process of the same user queued with this rank's token."""
        space = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4)
        while True:
            try:
                token, ancillary, _, _ = self._socket.recvmsg(256, space, socket.MSG_CMSG_CLOEXEC)
            except BlockingIOError:
                raise PermissionError("no descriptor came from a process of this user") from None
            sent = {kind: data for _, kind, data in ancillary}
            fds = array.array("i", sent.get(socket.SCM_RIGHTS, b""))
            _, user, _ = _CREDENTIALS.unpack(sent[socket.SCM_CREDENTIALS])
            ours = user == os.getuid() and secrets.compare_digest(token, self._endpoint.token)
            if ours and len(fds) == 1:
                return fds[0]
            for fd in fds:
                os.close(fd)
