"""Sends and receives whole messages over a stream socket."""

import selectors
import socket
import struct
import time
from collections.abc import Iterable
from typing import TypeVar

import msgspec

_LENGTH = struct.Struct("!Q")

_Source = TypeVar("_Source", bound="Channel | socket.socket")


def wait_readable(sources: Iterable[_Source], deadline: float) -> list[_Source]:
    """Returns the readable `sources`, waiting for one until `deadline` on the monotonic clock."""
    with selectors.PollSelector() as selector:
        for source in sources:
            selector.register(source, selectors.EVENT_READ, source)
        return [key.data for key, _ in selector.select(deadline - time.monotonic())]


class Channel:
    """Wraps a stream socket, and prefixes each message with its length."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, data: bytes) -> None:
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def send_object(self, message: object) -> None:
        """Sends `message` encoded as MessagePack."""
        self.send(msgspec.msgpack.encode(message))

    def receive(self) -> bytes:
        """Returns the next message. Raises EOFError once the other end has closed."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def _read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            try:
                part = self.socket.recv(min(length - len(data), 2**20))
            except ConnectionError:
                raise EOFError from None
            if not part:
                raise EOFError
            data += part
        return bytes(data)
