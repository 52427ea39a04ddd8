"""Implements the `tcp` backend: one plain socket per pair, with no framework and no thread.

A message is a header and the tensor's own bytes. As in MPI, messages move while their rank posts or
waits for any of them. One that arrives ahead of an expected message is buffered on the heap.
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

from gradwire.comm.backends.messages import MessageComm, memory_of, mismatch_error, signature_of
from gradwire.comm.base import Handle
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group
from gradwire.comm.sockets import Sockets
from gradwire.comm.timeouts import timed_out
from gradwire.errors import GradwireError, RankError, UsageError
from gradwire.system.network import addresses

# A header holds the tag, the length in bytes, and the text from `signature_of`.
_HEADER = struct.Struct("!HQ54s")
# Waking from a sleep takes longer than a short reply does, so a wait first spins for this long.
_SPIN_SECONDS = 1e-4


@dataclass(eq=False, slots=True)
class _Message:
    """Tracks the progress of one send or receive, and serves as its handle."""

    comm: "Tcp"
    peer: int
    tag: int
    signature: bytes
    # What has yet to be written or read, in order.
    left: list[memoryview]
    done: bool = False
    # The bytes of a message that arrived before its receive was posted.
    buffer: bytearray | None = None

    def wait(self) -> None:
        if not self.done:
            self.comm._wait(self)


@dataclass
class _Link:
    """Holds the socket to one peer, and the messages that are pending on it."""

    socket: socket.socket
    sends: deque[_Message] = field(default_factory=deque)
    receives: list[_Message] = field(default_factory=list)
    # The messages that arrived before their receives were posted.
    early: list[_Message] = field(default_factory=list)
    # As much of the next header as has been read, and the message whose bytes are being read.
    header: bytes = b""
    arriving: _Message | None = None


class Tcp(MessageComm):
    """Sends and receives on non-blocking sockets, from the caller's own thread."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._path = f"TCP on {addresses().get(group.address, group.address)}"
        self._failure: GradwireError | None = None
        self._sockets = Sockets(group)
        try:
            peers = [peer for peer in range(self.size) if peer != self.rank]
            self._links = {peer: _Link(self._sockets.to(peer)) for peer in peers}
        except BaseException:
            self._sockets.close()
            raise
        for link in self._links.values():
            link.socket.setblocking(False)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call, and closes its copies of the sockets."""
        self._fail(forked_child_error())

    def path(self, dtype: torch.dtype) -> str:
        return self._path

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        signature = signature_of(tensor).encode()
        header = memoryview(_HEADER.pack(tag, tensor.nbytes, signature))
        message = _Message(self, peer, tag, signature, [header, memory_of(tensor)])
        self._links[peer].sends.append(message)
        self._progress(peer)
        return message

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        message = _Message(self, peer, tag, signature_of(tensor).encode(), [memory_of(tensor)])
        self._links[peer].receives.append(message)
        return message

    def _wait(self, message: _Message) -> None:
        """Makes progress on all links until `message` is done or the timeout has passed."""
        deadline = time.monotonic() + self.timeout
        ready = [message.peer, *(peer for peer, link in self._links.items() if link.early)]
        while True:
            for peer in ready:
                self._progress(peer)
            if message.done:
                return
            if not (ready := self._poll(deadline)):
                raise self._fail(timed_out("a message", self.timeout, f"rank {message.peer}"))

    def _poll(self, deadline: float) -> list[int]:
        """Waits until a socket is ready, and returns the peers of those that are.

        The list is empty once `deadline` has passed.
        """
        poller, peers = select.poll(), {}
        for peer, link in self._links.items():
            events = select.POLLOUT if link.sends else 0
            events |= select.POLLIN if link.receives or link.arriving else 0
            if events:
                poller.register(link.socket, events)
                peers[link.socket.fileno()] = peer
        spin_until = time.monotonic() + _SPIN_SECONDS
        while time.monotonic() < spin_until and not poller.poll(0):
            os.sched_yield()
        left = deadline - time.monotonic()
        return [peers[fd] for fd, _ in poller.poll(left * 1000)] if left > 0 else []

    def _fail(self, error: GradwireError) -> GradwireError:
        """Closes all sockets, makes later calls raise `error`, and returns it.

        Part of a message may have moved, so the streams cannot be trusted again.
        """
        self._failure = error
        self._sockets.close()
        return error

    def _progress(self, peer: int) -> None:
        """Writes to and reads from `peer` as much as is possible without blocking."""
        if self._failure:
            raise self._failure
        link = self._links[peer]
        try:
            if link.sends:
                self._write(link)
            if link.receives or link.arriving:
                self._read(peer, link)
        except OSError as error:
            raise self._fail(RankError(f"the link to rank {peer} broke: {error}")) from None

    def _write(self, link: _Link) -> None:
        while link.sends:
            left = link.sends[0].left
            try:
                sent = link.socket.sendmsg(left)
            except BlockingIOError:
                return
            while left and sent >= len(left[0]):
                sent -= len(left.pop(0))
            if left:
                left[0] = left[0][sent:]
            else:
                link.sends.popleft().done = True

    def _read(self, peer: int, link: _Link) -> None:
        self._deliver_early(link)
        try:
            while link.receives or link.arriving:
                while link.arriving is None:
                    if not (part := link.socket.recv(_HEADER.size - len(link.header))):
                        raise ConnectionError("it closed the connection")
                    link.header += part
                    if len(link.header) == _HEADER.size:
                        link.arriving = self._parse_header(peer, link)
                left = link.arriving.left
                while left[0]:
                    if not (received := link.socket.recv_into(left[0])):
                        raise ConnectionError("it closed the connection")
                    left[0] = left[0][received:]
                link.arriving.done, link.arriving = True, None
                self._deliver_early(link)
        except BlockingIOError:
            return

    def _parse_header(self, peer: int, link: _Link) -> _Message:
        """Parses a complete header, and returns the posted receive or new buffer for its bytes."""
        tag, nbytes, signature = _HEADER.unpack(link.header)
        link.header, signature = b"", signature.rstrip(b"\0")
        if receive := self._match_receive(link, tag, signature):
            return receive
        buffer = bytearray(nbytes)
        link.early.append(_Message(self, peer, tag, signature, [memoryview(buffer)], buffer=buffer))
        return link.early[-1]

    def _match_receive(self, link: _Link, tag: int, signature: bytes) -> _Message | None:
        """Removes and returns the first posted receive with `tag`, or None if there is none."""
        for receive in link.receives:
            if receive.tag == tag:
                if receive.signature != signature:
                    sent, expected = signature.decode(errors="replace"), receive.signature.decode()
                    raise self._fail(mismatch_error(receive.peer, sent, self.rank, expected))
                link.receives.remove(receive)
                return receive
        return None

    def _deliver_early(self, link: _Link) -> None:
        """Copies buffered messages into the receives that have since been posted for them."""
        for early in [message for message in link.early if message.done]:
            if receive := self._match_receive(link, early.tag, early.signature):
                receive.left[0][:] = early.buffer or b""
                receive.done = True
                link.early.remove(early)

    def close(self) -> None:
        self._fail(UsageError("the group is closed"))
