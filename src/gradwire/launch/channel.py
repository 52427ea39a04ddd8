"""Sends and receives whole messages over a stream socket."""

import socket
import struct
import time
from collections.abc import Iterable
from multiprocessing.connection import wait
from typing import Any, TypeVar

import msgspec

_LENGTH = struct.Struct("!Q")

T = TypeVar("T")


def wait_readable(sources: Iterable[Any], deadline: float) -> list[Any]:
    """Returns the readable sockets or channels, waiting until `deadline` on the monotonic clock."""
    return wait(sources, deadline - time.monotonic())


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

    def receive_object(self, kind: type[T]) -> T:
        """Returns the next message, decoded from MessagePack as `kind`."""
        return msgspec.msgpack.decode(self.receive(), type=kind)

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
