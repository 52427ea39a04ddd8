"""The `tcp` backend: one plain socket per pair, with no framework and no thread.

A message is a header and the tensor's own bytes. As in MPI, messages move while their rank posts
or waits for any of them. One that stands in front of an expected message is held on the heap.
"""

import os
import select
import socket
import struct
import time
from collections import deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwire.comm.backends.messages import MessageComm, contents, disagreement, memory_of
from gradwire.comm.base import Handle
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group
from gradwire.comm.sockets import Sockets
from gradwire.comm.timeouts import timed_out
from gradwire.errors import GradwireError, RankError, UsageError
from gradwire.system.network import addresses

# The tag, the length in bytes, and the contents in words.
_HEADER = struct.Struct("!HQ54s")
# Waking from a sleep takes longer than a short reply does, so a wait looks again for a moment.
_EAGER_SECONDS = 1e-4


@dataclass(eq=False, slots=True)
class _Message:
    comm: "Tcp"
    peer: int
    tag: int
    contents: bytes
    # What has yet to be written or read, in order.
    left: list[memoryview]
    done: bool = False
    # Of a message that came before its receive was posted.
    held: bytearray | None = None

    def wait(self, timeout: float | None = None) -> None:
        if not self.done:
            self.comm._wait(self, self.comm.timeout if timeout is None else timeout)


@dataclass
class _Pair:
    socket: socket.socket
    sends: deque[_Message] = field(default_factory=deque)
    receives: list[_Message] = field(default_factory=list)
    early: list[_Message] = field(default_factory=list)
    header: bytes = b""
    arriving: _Message | None = None


class Tcp(MessageComm):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._path = f"TCP on {addresses().get(group.address, group.address)}"
        self._failure: GradwireError | None = None
        self._sockets = Sockets(group)
        try:
            peers = [peer for peer in range(self.size) if peer != self.rank]
            self._pairs = {peer: _Pair(self._sockets.to(peer)) for peer in peers}
        except BaseException:
            self._sockets.close()
            raise
        for pair in self._pairs.values():
            pair.socket.setblocking(False)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call, and closes its copies of the sockets."""
        self._fail(forked_child_error())

    def path(self, dtype: torch.dtype) -> str:
        return self._path

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        words = contents(tensor).encode()
        header = memoryview(_HEADER.pack(tag, tensor.nbytes, words))
        message = _Message(self, peer, tag, words, [header, memory_of(tensor)])
        self._pairs[peer].sends.append(message)
        self._move(peer)
        return message

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        message = _Message(self, peer, tag, contents(tensor).encode(), [memory_of(tensor)])
        self._pairs[peer].receives.append(message)
        return message

    def _wait(self, message: _Message, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        ready = [message.peer, *(peer for peer, pair in self._pairs.items() if pair.early)]
        while True:
            for peer in ready:
                self._move(peer)
            if message.done:
                return
            if not (ready := self._await_news(deadline)):
                raise self._fail(timed_out("a message", seconds, f"rank {message.peer}"))

    def _await_news(self, deadline: float) -> list[int]:
        poller, peers = select.poll(), {}
        for peer, pair in self._pairs.items():
            events = select.POLLOUT * bool(pair.sends)
            events |= select.POLLIN * bool(pair.receives or pair.arriving)
            if events:
                poller.register(pair.socket, events)
                peers[pair.socket.fileno()] = peer
        eager_until = time.monotonic() + _EAGER_SECONDS
        while time.monotonic() < eager_until and not poller.poll(0):
            os.sched_yield()
        left = deadline - time.monotonic()
        return [peers[fd] for fd, _ in poller.poll(left * 1000)] if left > 0 else []

    def _fail(self, error: GradwireError) -> GradwireError:
        """Part of a message may have moved, so the streams cannot be trusted again."""
        self._failure = error
        self._sockets.close()
        return error

    def _move(self, peer: int) -> None:
        if self._failure:
            raise self._failure
        pair = self._pairs[peer]
        try:
            if pair.sends:
                self._push(pair)
            if pair.receives or pair.arriving:
                self._pull(peer, pair)
        except OSError as error:
            raise self._fail(RankError(f"the link to rank {peer} broke: {error}")) from None

    def _push(self, pair: _Pair) -> None:
        while pair.sends:
            left = pair.sends[0].left
            try:
                sent = pair.socket.sendmsg(left)
            except BlockingIOError:
                return
            while left and sent >= len(left[0]):
                sent -= len(left.pop(0))
            if left:
                left[0] = left[0][sent:]
            else:
                pair.sends.popleft().done = True

    def _pull(self, peer: int, pair: _Pair) -> None:
        self._deliver_early(pair)
        try:
            while pair.receives or pair.arriving:
                while pair.arriving is None:
                    if not (part := pair.socket.recv(_HEADER.size - len(pair.header))):
                        raise ConnectionError("it closed the connection")
                    pair.header += part
                    if len(pair.header) == _HEADER.size:
                        pair.arriving = self._open(peer, pair)
                left = pair.arriving.left
                while left[0]:
                    if not (got := pair.socket.recv_into(left[0])):
                        raise ConnectionError("it closed the connection")
                    left[0] = left[0][got:]
                pair.arriving.done, pair.arriving = True, None
                self._deliver_early(pair)
        except BlockingIOError:
            return

    def _open(self, peer: int, pair: _Pair) -> _Message:
        """Where the message whose header has just come should go."""
        tag, nbytes, words = _HEADER.unpack(pair.header)
        pair.header, words = b"", words.rstrip(b"\0")
        if receive := self._claim(pair, tag, words):
            return receive
        held = bytearray(nbytes)
        pair.early.append(_Message(self, peer, tag, words, [memoryview(held)], held=held))
        return pair.early[-1]

    def _claim(self, pair: _Pair, tag: int, words: bytes) -> _Message | None:
        for receive in pair.receives:
            if receive.tag == tag:
                if receive.contents != words:
                    sent, expected = words.decode(errors="replace"), receive.contents.decode()
                    raise self._fail(disagreement(receive.peer, sent, self.rank, expected))
                pair.receives.remove(receive)
                return receive
        return None

    def _deliver_early(self, pair: _Pair) -> None:
        for early in [each for each in pair.early if each.done]:
            if receive := self._claim(pair, early.tag, early.contents):
                receive.left[0][:] = early.held or b""
                receive.done = True
                pair.early.remove(early)

    def close(self) -> None:
        self._fail(UsageError("the group is closed"))
