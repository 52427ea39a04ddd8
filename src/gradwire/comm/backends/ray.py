"""Implements the `ray` backend on Ray's object store, between ranks that are actors.

A receive is one call of the sender's actor. A long message is copied once, into the store, and read
from there in place. Tensors travel as NumPy arrays, since Ray would copy torch's.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.comm.backends.library import wide_type
from gradwire.comm.backends.messages import memory_of, signature_of, tensor_from_buffer
from gradwire.comm.backends.outbox import MessageRequest, OutboxComm, recv_timed_out
from gradwire.comm.base import Finish, Handle
from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import GradwireError, RankError, UnavailableError

# Ray's own bound for what it sends inside a reply and not through the store.
_INLINE_BYTES = 100 * 1024
# This tag differs from those of users and of the algorithms.
_SHARDS_TAG = 16382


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
            if not isinstance(memory, memoryview):  # the sender has put it into the store already
                return memory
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
        self._others = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        # A call of an actor costs as much as copying 10 MB. So the shards that have been started
        # wait here, and travel together when the first of them is finished.
        self._to_average: list[tuple[Tensor, list[Tensor]]] = []
        self._to_gather: list[list[Tensor]] = []

    def path(self, dtype: torch.dtype) -> str:
        return f"the object store of Ray {self._ray.__version__}"

    def _call_peer(self, signature: str, peer: int, tag: int) -> Any:
        """Calls the actor of `peer` for its next message, and returns the reply's object ref."""
        take, outbox = self._peers[peer]
        return take.remote(outbox, tuple(self._next_request(signature, peer, tag)))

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
        reply = self._call_peer(signature_of(tensor), peer, tag)
        return _Transfer(self, reply, peer, memory_of(tensor))

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        reply = self._call_peer(signature_of(like), peer, tag)
        return tensor_from_buffer(self._wait_for_reply(reply, peer), like.dtype)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        # The next piece goes into the store while this one is added.
        replies = deque(self._call_peer(signature_of(piece), peer, tag) for piece in pieces[:2])
        for index, piece in enumerate(pieces):
            addend = self._wait_for_reply(replies.popleft(), peer)
            if index + 2 < len(pieces):
                replies.append(self._call_peer(signature_of(pieces[index + 2]), peer, tag))
            piece.add_(tensor_from_buffer(addend, piece.dtype))

    def start_averaging(self, share: Tensor, parts: list[Tensor], slot: int) -> Finish:
        if wide_type(share.dtype) != share.dtype or self.size == 1:
            return super().start_averaging(share, parts, slot)
        self._to_average.append((share, parts))
        return partial(self._average, self._to_average)

    def start_gathering(self, parts: list[Tensor]) -> Finish:
        self._to_gather.append(parts)
        return partial(self._gather, self._to_gather)

    def _average(self, shards: list[tuple[Tensor, list[Tensor]]]) -> None:
        """Averages `shards` straight from the store, unless an earlier call has done so."""
        if shards is not self._to_average:
            return
        self._to_average = []
        stored = {peer: self._store([parts[peer] for _, parts in shards]) for peer in self._others}
        sums = [parts[self.rank] for _, parts in shards]
        for _, addends in self._swap(stored, sums):
            pairs = zip(shards, sums, addends, strict=True)
            sums = [torch.add(total, addend, out=share) for (share, _), total, addend in pairs]
        torch._foreach_div_(sums, self.size)

    def _gather(self, shards: list[list[Tensor]]) -> None:
        """All-gathers `shards`, unless an earlier call has done so. All peers read one object."""
        if shards is not self._to_gather or self.size == 1:
            shards.clear()
            return
        self._to_gather = []
        own = [parts[self.rank] for parts in shards]
        for peer, shares in self._swap(dict.fromkeys(self._others, self._store(own)), own):
            torch._foreach_copy_([parts[peer] for parts in shards], shares)

    def _store(self, tensors: list[Tensor]) -> Any:
        """Copies the tensors into one object of the store, and returns its ref."""
        return self._ray.put([np.frombuffer(memory_of(each), np.uint8) for each in tensors])

    def _swap(
        self, stored: dict[int, Any], like: list[Tensor]
    ) -> Iterator[tuple[int, list[Tensor]]]:
        """Gives each peer its object, and yields each peer with its tensors, sized as `like`."""
        signature = ", ".join(map(signature_of, like))
        sends = [self._offer(ref, signature, peer, _SHARDS_TAG) for peer, ref in stored.items()]
        replies = {peer: self._call_peer(signature, peer, _SHARDS_TAG) for peer in stored}
        for peer, reply in replies.items():
            arrays = zip(self._wait_for_reply(reply, peer), like, strict=True)
            yield peer, [tensor_from_buffer(array, each.dtype) for array, each in arrays]
        for send in sends:
            send.wait()
