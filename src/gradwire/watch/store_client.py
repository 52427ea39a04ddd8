"""Talks to a job's TCPStore without loading torch.

torch's own client takes seconds and hundreds of megabytes to load, and prints a stack trace when
the store goes away, as it does at the end of every job. The requests are those of
torch/csrc/distributed/c10d/TCPStoreBackend.hpp, and the tests run them against the real server.
"""

import socket
import struct

_VALIDATE, _SET, _GET, _CHECK, _DELETE, _APPEND = 0, 1, 3, 5, 8, 9
_MAGIC = 0x3C85F7CE
_SIZE = struct.Struct("=Q")
_TIMEOUT_SECONDS = 2
# The server refuses values of more than 8 MiB.
LARGEST_VALUE = 4 * 2**20


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


class StoreClient:
    """Sets and gets the keys under one prefix. Any failure raises an OSError."""

    def __init__(self, address: tuple[str, int], prefix: str) -> None:
        self._prefix = prefix
        self._socket = socket.create_connection(address, _TIMEOUT_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._replies = self._socket.makefile("rb")
        self._socket.sendall(struct.pack("=BI", _VALIDATE, _MAGIC))

    def _key(self, key: str) -> bytes:
        return _sized(f"/{self._prefix}/{key}".encode())

    def _ask(self, query: int, arguments: bytes, reply_size: int = 0) -> bytes:
        self._socket.sendall(bytes([query]) + arguments)
        return self._read(reply_size)

    def _read(self, size: int) -> bytes:
        if size > 2 * LARGEST_VALUE or len(data := self._replies.read(size)) < size:
            raise ConnectionError("the store has closed")
        return data

    def set(self, key: str, value: bytes) -> None:
        self._ask(_SET, self._key(key) + _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._ask(_APPEND, self._key(key) + _sized(value))

    def has(self, key: str) -> bool:
        return self._ask(_CHECK, _SIZE.pack(1) + self._key(key), 1) == b"\0"

    def get(self, key: str) -> bytes | None:
        """Returns the key's value, or None if it has none."""
        if not self.has(key):  # the server drops a client that gets a missing key
            return None
        return self._read(*_SIZE.unpack(self._ask(_GET, self._key(key), _SIZE.size)))

    def delete(self, key: str) -> None:
        self._ask(_DELETE, self._key(key), _SIZE.size)

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
