"""Implements the `grpc` backend on grpcio, with raw bytes in place of Protocol Buffers.

Every rank is a server. A receive is one call: a unary one for a short message, and otherwise a
stream of chunks, which keeps any size within gRPC's limits and each chunk within the cache.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import grpc
import msgspec
import torch
from torch import Tensor

from gradwire.comm.backends.messages import memory_of, signature_of, tensor_from_buffer
from gradwire.comm.backends.outbox import MessageRequest, OutboxComm, recv_timed_out
from gradwire.comm.base import Handle
from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import GradwireError, MismatchError, RankError, WaitTimeoutError
from gradwire.system.network import addresses, endpoint

_SERVICE = "gradwire.Outbox"
_CHUNK_BYTES = 2**20
# Threads are made only as needed. Each call that waits for its message holds one.
_MAX_THREADS = 1024
_STATUS_CODES = {
    MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    WaitTimeoutError: grpc.StatusCode.DEADLINE_EXCEEDED,
    RankError: grpc.StatusCode.ABORTED,
}
_SERVER_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 1024)]
# A proxy named in the environment is ignored, so that data goes only to the run's own hosts.
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0)]


@dataclass(frozen=True)
class _Transfer:
    """Tracks a receive that runs on a thread of the pool."""

    future: Future[None]
    peer: int
    timeout: float

    def wait(self) -> None:
        try:
            self.future.exception(self.timeout)
        except TimeoutError:
            raise recv_timed_out(self.peer, self.timeout) from None
        self.future.result()


@dataclass(frozen=True)
class _Peer:
    """Holds the channel to one rank's server, its token, and the stubs of its two methods."""

    channel: grpc.Channel
    token: bytes
    whole: Callable[..., bytes]
    chunks: Callable[..., Iterator[bytes]]


class Grpc(OutboxComm):
    """Serves this rank's outbox over gRPC, and receives by calling the other ranks' servers."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        interface = addresses().get(group.address, group.address)
        self._path = f"grpcio {grpc.__version__} on {interface}"
        self._token = secrets.token_bytes()
        self._peers: dict[int, _Peer] = {}
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        self._server = grpc.server(self._threads, options=_SERVER_OPTIONS)
        methods = {
            "Whole": grpc.unary_unary_rpc_method_handler(self._serve_whole),
            "Chunks": grpc.unary_stream_rpc_method_handler(self._serve_chunks),
        }
        self._server.add_registered_method_handlers(_SERVICE, methods)
        port = self._server.add_insecure_port(endpoint(group.address, 0))
        self.target = endpoint(group.address, port)
        self._server.start()
        try:
            servers = StoreAllGather(group).exchange((self.target, self._token), tuple[str, bytes])
        except BaseException:
            self.close()
            raise
        for peer, (target, token) in enumerate(servers):
            channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
            self._peers[peer] = _Peer(
                channel,
                token,
                channel.unary_unary(f"/{_SERVICE}/Whole", _registered_method=True),
                channel.unary_stream(f"/{_SERVICE}/Chunks", _registered_method=True),
            )

    def path(self, dtype: torch.dtype) -> str:
        return self._path

    @contextmanager
    def _serving(self, payload: bytes, context: Any) -> Iterator[memoryview]:
        """Checks a request's token, and yields the bytes of the message that it asks for."""
        length = len(self._token)
        if not secrets.compare_digest(payload[:length], self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "that is not this run's token")
        try:
            request = msgspec.msgpack.decode(payload[length:], type=MessageRequest)
            with self.take_message(request) as memory:
                yield memory
        except GradwireError as error:
            context.abort(_STATUS_CODES[type(error)], str(error))

    def _serve_whole(self, request: bytes, context: Any) -> bytes:
        with self._serving(request, context) as memory:
            return bytes(memory)  # grpcio takes no other kind of buffer

    def _serve_chunks(self, request: bytes, context: Any) -> Iterator[bytes]:
        with self._serving(request, context) as memory:
            for offset in range(0, len(memory), _CHUNK_BYTES):
                yield bytes(memory[offset : offset + _CHUNK_BYTES])

    def _fetch_chunks(self, peer: int, request: MessageRequest, nbytes: int) -> Iterator[bytes]:
        """Asks `peer` for a message, and yields its chunks as they arrive."""
        other = self._peers[peer]
        payload = other.token + msgspec.msgpack.encode(request)
        try:
            if nbytes <= _CHUNK_BYTES:
                yield other.whole(payload, timeout=self.timeout)
            else:
                yield from other.chunks(payload, timeout=self.timeout)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise recv_timed_out(peer, self.timeout) from None
            if error.code() == _STATUS_CODES[MismatchError]:
                raise MismatchError(error.details()) from None
            raise RankError(f"recv from rank {peer}: {error.details()}") from None

    def _receive(self, memory: memoryview, peer: int, request: MessageRequest) -> None:
        offset = 0
        for chunk in self._fetch_chunks(peer, request, len(memory)):
            memory[offset : offset + len(chunk)] = chunk
            offset += len(chunk)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        memory, request = memory_of(tensor), self._next_request(signature_of(tensor), peer, tag)
        future = self._threads.submit(self._receive, memory, peer, request)
        return _Transfer(future, peer, self.timeout)

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        request = self._next_request(signature_of(like), peer, tag)
        if like.nbytes <= _CHUNK_BYTES:
            (chunk,) = self._fetch_chunks(peer, request, like.nbytes)
            return tensor_from_buffer(chunk, like.dtype)
        buffer = self.scratch("borrowed", like.numel(), like.dtype)
        self._receive(memory_of(buffer), peer, request)
        return buffer

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        for piece in pieces:
            offset, request = 0, self._next_request(signature_of(piece), peer, tag)
            for chunk in self._fetch_chunks(peer, request, piece.nbytes):
                addend = tensor_from_buffer(chunk, piece.dtype)
                piece[offset : offset + len(addend)].add_(addend)
                offset += len(addend)

    def close(self) -> None:
        super().close()
        for peer in self._peers.values():
            peer.channel.close()
        # A reply that has left the outbox may still be on its way.
        self._server.stop(self.timeout).wait(self.timeout)
        self._threads.shutdown(wait=False, cancel_futures=True)
