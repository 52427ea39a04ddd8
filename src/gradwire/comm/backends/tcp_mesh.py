"""Carries the `gradwire` backend's messages between hosts, on the TCP mesh of the C++ core."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire import _core
from gradwire.comm.algorithms.steps import Message, Step, steps_of
from gradwire.comm.backends.engine import OP_CODES, REQUEST_CODES, TYPES, Unusable
from gradwire.comm.backends.messages import MessageComm, algorithm_for
from gradwire.comm.base import Handle, Op
from gradwire.comm.forking import protect_from_children
from gradwire.comm.group import Group
from gradwire.comm.mesh_setup import Connections
from gradwire.errors import RankError, UsageError, WaitTimeoutError

# An all-reduce takes one step, in which each rank sends its whole tensor to every other, as long as
# a rank sends no more than this in all.
_ONE_STEP_BYTES = 64 * 1024
# A segment holds this much for each rank. It is summed and passed on while it is in the cache.
_MESSAGE_BYTES = 512 * 1024
_NO_MESSAGE = Message(0, 0, 0)
_BYTE = TYPES[torch.uint8]


def _as_tuples(steps: list[Step]) -> list[tuple[Message, Message, bool]]:
    """Returns steps as the core takes them. Each may have only one send and one receive."""
    found = []
    for step in steps:
        (send,) = step.sends or [_NO_MESSAGE]
        (receive,) = step.adds + step.overwrites or [_NO_MESSAGE]
        found.append((send, receive, bool(step.adds)))
    return found


@functools.lru_cache(1024)
def _schedule(rank: int, size: int, count: int, width: int) -> _core.Schedule:
    """Returns one rank's steps in an all-reduce of `count` elements, each of `width` bytes."""
    name, segment = algorithm_for(count * width), _MESSAGE_BYTES * size // width
    lengths = segment, (count - 1) % segment + 1 if count else 0
    steps, last_steps = (_as_tuples(steps_of(name, rank, size, length)) for length in lengths)
    return _core.Schedule(count, segment, steps, last_steps)


@dataclass(frozen=True)
class _Transfer:
    """Tracks a send or a receive that the core is carrying out."""

    mesh: "TcpMesh"
    transfer: _core.Transfer

    def wait(self) -> None:
        mesh = self.mesh
        mesh._core.wait(self.transfer, mesh.timeout)
        mesh._in_flight.pop(self.transfer, None)


def _close(core: _core.Mesh, in_flight: dict[_core.Transfer, Tensor]) -> None:
    core.close()
    in_flight.clear()


class TcpMesh(MessageComm):
    """Sends to the ranks of other hosts. Its collectives need each rank to be alone on its host."""

    def __init__(self, group: Group, connections: Connections) -> None:
        super().__init__(group)
        names = [f"rank {group.name_of(rank)}" for rank in range(group.size)]
        sockets = [each.detach() if each else -1 for each in connections.sockets]
        # Messages are kept side by side, and each one's elements have to be aligned.
        small_bytes = _ONE_STEP_BYTES // (group.size - 1) // 64 * 64
        core = _core.Mesh(group.rank, sockets, names, connections.hosts, small_bytes)
        self._core: _core.Mesh | Unusable = core
        self._interface = connections.interface
        # The core's thread reads and writes these, even if their handles are dropped.
        self._in_flight: dict[_core.Transfer, Tensor] = {}
        self._finalizer = weakref.finalize(self, _close, core, self._in_flight)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self._core = Unusable(forked=True)

    def path(self, dtype: torch.dtype) -> str:
        return f"TCP on {self._interface}"

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def set_in_background(self, beside: bool) -> None:
        self._core.set_in_background(beside)

    def abort(self, error: RankError) -> None:
        """Makes every call raise `error`, even one that another thread is blocked in."""
        if not isinstance(core := self._core, Unusable):
            core.abort(isinstance(error, WaitTimeoutError), str(error))

    def agree(self, call: str) -> bool:
        """Returns whether all ranks describe their call by the same text."""
        return self._core.agree(call, self.timeout)

    def can_reduce(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.dtype in TYPES

    def all_reduce_if_agreed(self, call: str, tensor: Tensor, op: Op) -> bool:
        """Does `agree`, and if they do, reduces a contiguous tensor that it `can_reduce`."""
        schedule = _schedule(self.rank, self.size, tensor.numel(), tensor.itemsize)
        codes = TYPES[tensor.dtype], OP_CODES[op]
        return self._core.all_reduce(call, schedule, tensor.data_ptr(), *codes, self.timeout)

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("send", tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("receive", tensor, peer, tag)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        if not all(piece.dtype in TYPES for piece in pieces):
            super()._add_from(pieces, peer, tag)
            return
        for piece in pieces:
            self._post("add", piece, peer, tag).wait()

    def _post(self, kind: str, tensor: Tensor, peer: int, tag: int) -> Handle:
        """Starts a transfer. A type that the core does not know travels as bytes."""
        if not tensor.is_cpu:  # the core trusts the addresses that it gets
            raise UsageError(f"the gradwire engine cannot send a tensor on {tensor.device}")
        known = TYPES.get(tensor.dtype)
        count, code = (tensor.nbytes, _BYTE) if known is None else (tensor.numel(), known)
        transfer = self._core.post(REQUEST_CODES[kind], tensor.data_ptr(), count, code, peer, tag)
        if not transfer.done:
            self._in_flight[transfer] = tensor
        return _Transfer(self, transfer)

    def close(self) -> None:
        if not isinstance(self._core, Unusable):
            self._finalizer()
            self._core = Unusable(forked=False)
