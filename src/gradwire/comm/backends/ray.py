"""Implements the `ray` backend on Ray's object store, between ranks that are actors.

A receive is one call of the sender's actor. A long message is copied once, into the store, and read
from there in place. Tensors travel as NumPy arrays, since Ray would copy torch's.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.comm.backends.messages import memory_of, tensor_from_buffer
from gradwire.comm.backends.outbox import MessageRequest, OutboxComm, recv_timed_out
from gradwire.comm.base import Handle
from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import GradwireError, RankError, UnavailableError

# Ray's own bound for what it sends inside a reply and not through the store.
_INLINE_BYTES = 100 * 1024


class RayHost:
    """Serves the outboxes of the rank in a Ray actor.

    The actor subclasses it, and must be named.
    """

    def __init__(self) -> None:
        self.outboxes: list[OutboxComm] = []

    @staticmethod
    def threads_for(ranks: int) -> int:
        """Returns how many threads the actor needs in a group of `ranks`.

        A call that waits for its message holds a thread, and an algorithm makes several at once.
        """
        return 16 + 4 * ranks

    def take(self, outbox: int, request: tuple[int, int, int, str]) -> Any:
        """Returns a message to the peer that calls: as bytes if short, else as an object ref."""
        with self.outboxes[outbox].take_message(MessageRequest(*request)) as memory:
            if len(memory) < _INLINE_BYTES:
                return bytes(memory)
            # Ray would copy a returned array only later, when the sender may have changed it.
            return import_module("ray").put(np.frombuffer(memory, np.uint8))


@dataclass
class _Transfer:
    """Tracks a receive, and copies the reply into its tensor when it is first waited for."""

    comm: "Ray"
    reply: Any
    peer: int
    target: memoryview | None

    def wait(self) -> None:
        if self.target is not None:
            self.target[:] = memoryview(self.comm._wait_for_reply(self.reply, self.peer))
            self.reply = self.target = None


class Ray(OutboxComm):
    """Receives by calling the sender's actor, which serves that rank's outbox."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        if group.actor is None:
            raise UnavailableError("cannot use ray: the ranks are not Ray actors")
        self._ray: Any = import_module("ray")
        group.actor.outboxes.append(self)
        # The ranks exchange their actors' names, since a handle would cross the store as a pickle.
        own = self._ray.get_runtime_context().get_actor_name(), len(group.actor.outboxes) - 1
        endpoints = StoreAllGather(group).exchange(own, tuple[str, int])
        self._peers = [(self._ray.get_actor(name).take, outbox) for name, outbox in endpoints]

    def path(self, dtype: torch.dtype) -> str:
        return f"the object store of Ray {self._ray.__version__}"

    def _call_peer(self, like: Tensor, peer: int, tag: int) -> Any:
        """Calls the actor of `peer` for its next message, and returns the reply's object ref."""
        take, outbox = self._peers[peer]
        return take.remote(outbox, tuple(self._next_request(like, peer, tag)))

    def _wait_for_reply(self, reply: Any, peer: int) -> Any:
        """Waits for `reply`, and returns the message's bytes."""
        try:
            value = self._ray.get(reply, timeout=self.timeout)
            return value if isinstance(value, bytes) else self._ray.get(value, timeout=self.timeout)
        except self._ray.exceptions.GetTimeoutError:
            raise recv_timed_out(peer, self.timeout) from None
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), GradwireError):
                raise cause from None
            reason = str(cause or error).splitlines()[0]
            raise RankError(f"recv from rank {peer}: {reason}") from None

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return _Transfer(self, self._call_peer(tensor, peer, tag), peer, memory_of(tensor))

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        reply = self._call_peer(like, peer, tag)
        return tensor_from_buffer(self._wait_for_reply(reply, peer), like.dtype)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        # The next piece goes into the store while this one is added.
        replies = deque(self._call_peer(piece, peer, tag) for piece in pieces[:2])
        for index, piece in enumerate(pieces):
            addend = self._wait_for_reply(replies.popleft(), peer)
            if index + 2 < len(pieces):
                replies.append(self._call_peer(pieces[index + 2], peer, tag))
            piece.add_(tensor_from_buffer(addend, piece.dtype))
