"""Plain TCP connections between ranks, with no framework: what a link itself delivers."""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import RankError, WaitTimeoutError
from gradwire.system.network import dial, listen, next_caller

_BLOCK_BYTES = 2**20


class Sockets:
    """Making one is a collective call. A pair connects when both first ask for each other."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._listener = listen(group.address)
        self._token = secrets.token_bytes()
        self._open: dict[int, socket.socket] = {}
        own = (group.address, self._listener.getsockname()[1], self._token)
        self._cards = StoreAllGather(group).exchange(own, tuple[str, int, bytes])
        # Small enough to stay in the cache: it is the link that is measured, not memory.
        self._incoming: dict[int, bytearray] = {}
        self._outgoing = memoryview(bytes(_BLOCK_BYTES))

    def to(self, peer: int, stream: int = 0) -> socket.socket:
        group = self._group
        key = stream * group.size + peer
        deadline = time.monotonic() + group.timeout
        address, port, token = self._cards[peer]
        try:
            if group.rank > peer and key not in self._open:
                own_key = stream * group.size + group.rank
                self._open[key] = dial(address, port, token, own_key, group.timeout)
            while key not in self._open:
                caller, connection = next_caller(self._listener, self._token, deadline)
                connection.settimeout(group.timeout)
                self._open[caller] = connection
        except OSError as error:
            raise RankError(
                f"no connection between {group.address} and rank {peer} at {address} ({error}); "
                "check the firewall, or name the right interface in GLOO_SOCKET_IFNAME"
            ) from None
        return self._open[key]

    def refusal(self, peer: int, seconds: float) -> str | None:
        """Why `peer` cannot be reached, if so. The peer need not take part."""
        try:
            socket.create_connection(self._cards[peer][:2], seconds).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    def send(self, peer: int, nbytes: int, stream: int = 0) -> None:
        connection = self.to(peer, stream)
        with self._talking_to(peer):
            for at in range(0, nbytes, _BLOCK_BYTES):
                connection.sendall(self._outgoing[: nbytes - at])

    def receive(self, peer: int, nbytes: int, stream: int = 0) -> None:
        connection = self.to(peer, stream)
        if (block := self._incoming.get(stream)) is None:  # kept, so that making it is not timed
            block = self._incoming[stream] = bytearray(_BLOCK_BYTES // 4)
        with self._talking_to(peer):
            while nbytes:
                if not (got := connection.recv_into(block, min(nbytes, len(block)))):
                    raise ConnectionError("it closed the connection")
                nbytes -= got

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            waited = f"the whole timeout of {self._group.timeout:g} s"
            raise WaitTimeoutError(f"the link to rank {peer} was silent for {waited}") from None
        except OSError as error:
            raise RankError(f"the link to rank {peer} broke: {error}") from None

    def close(self) -> None:
        for connection in (self._listener, *self._open.values()):
            connection.close()
