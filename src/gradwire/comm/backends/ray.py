"""The `ray` backend: Ray's object store, between ranks that are actors.

A receive is one call of the sender's actor. A long message is copied once, into the store, and
read from there in place. Tensors travel as NumPy arrays, since Ray would copy torch's.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.comm.backends.messages import memory_of, read_only
from gradwire.comm.backends.outbox import Claim, OutboxComm, late
from gradwire.comm.base import Handle
from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import GradwireError, RankError, UnavailableError

# Ray's own bound for what it sends inside a reply and not through the store.
_INLINE_BYTES = 100 * 1024


class RayHost:
    """What an actor needs in order to hold ranks of this backend. It must have a name."""

    def __init__(self) -> None:
        self.outboxes: list[OutboxComm] = []

    @staticmethod
    def threads_for(ranks: int) -> int:
        """A call that waits for its message holds a thread, and an algorithm makes several."""
        return 16 + 4 * ranks

    def take(self, outbox: int, claim: tuple[int, int, int, str]) -> Any:
        with self.outboxes[outbox].taking(Claim(*claim)) as memory:
            if len(memory) < _INLINE_BYTES:
                return bytes(memory)
            # Ray would copy a returned array only later, when the sender may have changed it.
            return import_module("ray").put(np.frombuffer(memory, np.uint8))


@dataclass
class _Transfer:
    comm: "Ray"
    reply: Any
    peer: int
    target: memoryview | None

    def wait(self, timeout: float | None = None) -> None:
        if self.target is not None:
            self.target[:] = memoryview(self.comm._get(self.reply, self.peer, timeout))
            self.reply = self.target = None


class Ray(OutboxComm):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        if group.actor is None:
            raise UnavailableError("cannot use ray: the ranks are not Ray actors")
        self._ray: Any = import_module("ray")
        group.actor.outboxes.append(self)
        # Names, as a handle would have to cross the store as a pickle.
        own = self._ray.get_runtime_context().get_actor_name(), len(group.actor.outboxes) - 1
        cards = StoreAllGather(group).exchange(own, tuple[str, int])
        self._peers = [(self._ray.get_actor(name).take, outbox) for name, outbox in cards]

    def path(self, dtype: torch.dtype) -> str:
        return f"the object store of Ray {self._ray.__version__}"

    def _ask(self, like: Tensor, peer: int, tag: int) -> Any:
        take, outbox = self._peers[peer]
        return take.remote(outbox, tuple(self._claim(like, peer, tag)))

    def _get(self, reply: Any, peer: int, timeout: float | None = None) -> Any:
        seconds = self.timeout if timeout is None else timeout
        try:
            value = self._ray.get(reply, timeout=seconds)
            return value if isinstance(value, bytes) else self._ray.get(value, timeout=seconds)
        except self._ray.exceptions.GetTimeoutError:
            raise late(peer, seconds) from None
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), GradwireError):
                raise cause from None
            raise RankError(
                f"recv from rank {peer}: {str(cause or error).splitlines()[0]}"
            ) from None

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return _Transfer(self, self._ask(tensor, peer, tag), peer, memory_of(tensor))

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        return read_only(self._get(self._ask(like, peer, tag), peer), like.dtype)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        # The next piece goes into the store while this one is added.
        replies = deque(self._ask(piece, peer, tag) for piece in pieces[:2])
        for index, piece in enumerate(pieces):
            addend = self._get(replies.popleft(), peer)
            replies.extend(self._ask(each, peer, tag) for each in pieces[index + 2 : index + 3])
            piece.add_(read_only(addend, piece.dtype))
