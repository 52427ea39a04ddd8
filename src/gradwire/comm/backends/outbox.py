"""Keeps sent messages until their receiver asks, for backends that work by remote calls.

The receiver's call is then the whole exchange, as it is in a program written for such a library.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from gradwire.comm.backends.messages import MessageComm, memory_of, mismatch_error, signature_of
from gradwire.comm.base import Handle
from gradwire.comm.group import Group
from gradwire.comm.timeouts import timed_out
from gradwire.errors import GradwireError, RankError, UsageError, WaitTimeoutError


class MessageRequest(NamedTuple):
    """Asks a sender for one message.

    Remote calls overtake each other, so it gives the message's number within its tag.
    """

    receiver: int
    tag: int
    number: int
    signature: str


@dataclass
class _PendingSend:
    """Holds a message in the outbox, and serves as the handle of its send."""

    # The tensor's bytes, or whatever a subclass sends in their place.
    payload: Any
    signature: str
    peer: int
    timeout: float
    taken: threading.Event = field(default_factory=threading.Event)
    failure: GradwireError | None = None

    def wait(self) -> None:
        if not self.taken.wait(self.timeout):
            raise timed_out("send", self.timeout, f"rank {self.peer}")
        if self.failure:
            raise self.failure


class OutboxComm(MessageComm):
    """Implements a send by putting it in an outbox, from which a subclass serves remote calls."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._outbox: dict[tuple[int, int, int], _PendingSend] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._sent: Counter[tuple[int, int]] = Counter()
        self._requested: Counter[tuple[int, int]] = Counter()

    def pulls_from(self, peer: int) -> bool:
        return True

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("the group is closed")

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._offer(memory_of(tensor), signature_of(tensor), peer, tag)

    def _offer(self, payload: Any, signature: str, peer: int, tag: int) -> Handle:
        """Puts a message into the outbox. Its receiver has to give the same `signature`."""
        self._require_open()
        send = _PendingSend(payload, signature, peer, self.timeout)
        with self._changed:
            self._outbox[peer, tag, self._sent[peer, tag]] = send
            self._sent[peer, tag] += 1
            self._changed.notify_all()
        return send

    def _next_request(self, signature: str, peer: int, tag: int) -> MessageRequest:
        """Returns the request for the next message from `peer` with this tag."""
        self._require_open()
        self._requested[peer, tag] += 1
        return MessageRequest(self.rank, tag, self._requested[peer, tag] - 1, signature)

    @contextmanager
    def take_message(self, request: MessageRequest) -> Iterator[Any]:
        """Waits for the requested message and yields its payload, on a thread of the RPC library.

        The send completes when the block ends.
        """
        key = request[:3]
        with self._changed:
            self._changed.wait_for(lambda: key in self._outbox or self._closed, self.timeout)
            send = self._outbox.pop(key, None)
        if send is None and self._closed:
            raise RankError(f"recv: rank {self.rank} has left the group")
        if send is None:
            raise recv_timed_out(self.rank, self.timeout)
        try:
            if send.signature != request.signature:
                raise mismatch_error(self.rank, send.signature, request.receiver, request.signature)
            yield send.payload
        except BaseException as error:
            lost = RankError(f"send: rank {request.receiver} did not take the whole message")
            send.failure = error if isinstance(error, GradwireError) else lost
            raise
        finally:
            send.taken.set()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def recv_timed_out(peer: int, seconds: float) -> WaitTimeoutError:
    return timed_out("recv", seconds, f"rank {peer}")
