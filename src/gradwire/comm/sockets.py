"""Connects ranks by plain TCP with no framework, which shows what a link itself delivers."""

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
    """Holds this rank's TCP connections to the others. All ranks must create it together.

    A pair of ranks connects when both first ask for each other.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._listener = listen(group.address)
        self._token = secrets.token_bytes()
        self._connections: dict[int, socket.socket] = {}
        own = (group.address, self._listener.getsockname()[1], self._token)
        self._endpoints = StoreAllGather(group).exchange(own, tuple[str, int, bytes])
        # The buffers are small enough to stay in the cache, so that the link is measured, not
        # memory.
        self._incoming: dict[int, bytearray] = {}
        self._outgoing = memoryview(bytes(_BLOCK_BYTES))

    def to(self, peer: int, stream: int = 0) -> socket.socket:
        """Returns the connection to `peer` with the number `stream`, and opens it on first use."""
        group = self._group
        key = stream * group.size + peer
        deadline = time.monotonic() + group.timeout
        address, port, token = self._endpoints[peer]
        try:
            if group.rank > peer and key not in self._connections:
                own_key = stream * group.size + group.rank
                self._connections[key] = dial(address, port, token, own_key, group.timeout)
            while key not in self._connections:
                caller, connection = next_caller(self._listener, self._token, deadline)
                connection.settimeout(group.timeout)
                self._connections[caller] = connection
        except OSError as error:
            raise RankError(
                f"no connection between {group.address} and rank {peer} at {address} ({error}); "
                "check the firewall, or name the right interface in GLOO_SOCKET_IFNAME"
            ) from None
        return self._connections[key]

    def refusal(self, peer: int, seconds: float) -> str | None:
        """Returns why `peer` cannot be reached, or None if it can. The peer need not take part."""
        try:
            socket.create_connection(self._endpoints[peer][:2], seconds).close()
        except OSError as error:
            return error.strerror or str(error)
        return None

    def send(self, peer: int, nbytes: int, stream: int = 0) -> None:
        """Sends `nbytes` zero bytes to `peer`."""
        connection = self.to(peer, stream)
        with self._translating_errors(peer):
            for offset in range(0, nbytes, _BLOCK_BYTES):
                connection.sendall(self._outgoing[: nbytes - offset])

    def receive(self, peer: int, nbytes: int, stream: int = 0) -> None:
        """Receives `nbytes` bytes from `peer`, and discards them."""
        connection = self.to(peer, stream)
        if (block := self._incoming.get(stream)) is None:  # kept, so that making it is not timed
            block = self._incoming[stream] = bytearray(_BLOCK_BYTES // 4)
        with self._translating_errors(peer):
            while nbytes:
                if not (received := connection.recv_into(block, min(nbytes, len(block)))):
                    raise ConnectionError("it closed the connection")
                nbytes -= received

    @contextmanager
    def _translating_errors(self, peer: int) -> Iterator[None]:
        """Turns a socket's errors into ones that name `peer`."""
        try:
            yield
        except TimeoutError:
            waited = f"the whole timeout of {self._group.timeout:g} s"
            raise WaitTimeoutError(f"the link to rank {peer} was silent for {waited}") from None
        except OSError as error:
            raise RankError(f"the link to rank {peer} broke: {error}") from None

    def close(self) -> None:
        for connection in (self._listener, *self._connections.values()):
            connection.close()
