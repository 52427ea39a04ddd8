"""Messages of a backend that works by remote calls. They wait here until their receiver asks.

The receiver's call is then the whole exchange, as it is in a program written for such a library.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from gradwire.comm.backends.messages import MessageComm, contents, disagreement, memory_of
from gradwire.comm.base import Handle
from gradwire.comm.group import Group
from gradwire.comm.timeouts import timed_out
from gradwire.errors import GradwireError, RankError, UsageError, WaitTimeoutError


class Claim(NamedTuple):
    """Calls overtake each other, so a message is asked for by its number within its tag."""

    receiver: int
    tag: int
    number: int
    contents: str


@dataclass
class _Offer:
    memory: memoryview
    contents: str
    peer: int
    timeout: float
    taken: threading.Event = field(default_factory=threading.Event)
    failure: GradwireError | None = None

    def wait(self, timeout: float | None = None) -> None:
        seconds = self.timeout if timeout is None else timeout
        if not self.taken.wait(seconds):
            raise timed_out("send", seconds, f"rank {self.peer}")
        if self.failure:
            raise self.failure


class OutboxComm(MessageComm):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._offers: dict[tuple[int, int, int], _Offer] = {}
        self._changed = threading.Condition()
        self._closed = False
        self._sent: Counter[tuple[int, int]] = Counter()
        self._claimed: Counter[tuple[int, int]] = Counter()

    def pulls_from(self, peer: int) -> bool:
        return True

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("the group is closed")

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        self._require_open()
        offer = _Offer(memory_of(tensor), contents(tensor), peer, self.timeout)
        with self._changed:
            self._offers[peer, tag, self._sent[peer, tag]] = offer
            self._sent[peer, tag] += 1
            self._changed.notify_all()
        return offer

    def _claim(self, like: Tensor, peer: int, tag: int) -> Claim:
        self._require_open()
        self._claimed[peer, tag] += 1
        return Claim(self.rank, tag, self._claimed[peer, tag] - 1, contents(like))

    @contextmanager
    def taking(self, claim: Claim) -> Iterator[memoryview]:
        """On a thread of the library. The sender gets its tensor back when this ends."""
        key = claim[:3]
        with self._changed:
            self._changed.wait_for(lambda: key in self._offers or self._closed, self.timeout)
            offer = self._offers.pop(key, None)
        if offer is None and self._closed:
            raise RankError(f"recv: rank {self.rank} has left the group")
        if offer is None:
            raise late(self.rank, self.timeout)
        try:
            if offer.contents != claim.contents:
                raise disagreement(self.rank, offer.contents, claim.receiver, claim.contents)
            yield offer.memory
        except BaseException as error:
            lost = RankError(f"send: rank {claim.receiver} did not take the whole message")
            offer.failure = error if isinstance(error, GradwireError) else lost
            raise
        finally:
            offer.taken.set()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()


def late(peer: int, seconds: float) -> WaitTimeoutError:
    return timed_out("recv", seconds, f"rank {peer}")
