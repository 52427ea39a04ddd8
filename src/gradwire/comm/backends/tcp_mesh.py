"""Carries the `gradwire` backend's messages between hosts, on the TCP mesh of the C++ core."""

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire import _core
from gradwire.comm.algorithms.steps import Message, Step, steps_of
from gradwire.comm.backends.core_messages import CoreMessages
from gradwire.comm.backends.engine import OP_CODES, TYPES, Engine
from gradwire.comm.backends.library import as_bytes
from gradwire.comm.backends.messages import MessageComm, algorithm_for
from gradwire.comm.base import Handle, Op
from gradwire.comm.group import Group, host_of
from gradwire.comm.mesh_setup import Connections
from gradwire.errors import RankError, UsageError, WaitTimeoutError

# An all-reduce takes one step, in which each rank sends its whole tensor to every other, as long as
# a rank sends no more than this in all.
_ONE_STEP_BYTES = 128 * 1024
# A segment holds this much for each host. It is summed and passed on while it is in the cache.
_MESSAGE_BYTES = 512 * 1024
# How many new segments start while the messages of one step travel.
_SEGMENTS_PER_STEP = 3
_NO_MESSAGE = Message(0, 0, 0)


def _as_tuples(steps: list[Step]) -> list[tuple[Message, Message, bool]]:
    """Returns steps as the core takes them. Each may have only one send and one receive."""
    found = []
    for step in steps:
        (send,) = step.sends or [_NO_MESSAGE]
        (receive,) = step.adds + step.overwrites or [_NO_MESSAGE]
        found.append((send, receive, bool(step.adds)))
    return found


@functools.lru_cache(1024)
def _schedule(host: int, hosts: int, count: int, width: int) -> _core.Schedule:
    """Returns one host's steps in an all-reduce of `count` elements, each of `width` bytes."""
    name, segment = algorithm_for(count * width), _MESSAGE_BYTES * hosts // width
    lengths = segment, (count - 1) % segment + 1 if count else 0
    steps, last_steps = (_as_tuples(steps_of(name, host, hosts, length)) for length in lengths)
    return _core.Schedule(count, segment, steps, last_steps, _SEGMENTS_PER_STEP)


class TcpMesh(CoreMessages, MessageComm):
    """Sends to the ranks of other hosts, and all-reduces together with this host's `engine`."""

    core: _core.Mesh

    def __init__(
        self, group: Group, connections: Connections, hosts: list[list[int]], engine: Engine
    ) -> None:
        super().__init__(group)
        names = [f"rank {group.name_of(rank)}" for rank in range(group.size)]
        sockets = [each.detach() if each else -1 for each in connections.sockets]
        # Messages are kept side by side, and each one's elements have to be aligned.
        small_bytes = _ONE_STEP_BYTES // (group.size - 1) // 64 * 64
        self._adopt(_core.Mesh(group.rank, sockets, names, connections.hosts, hosts, small_bytes))
        self._interface, self._engine = connections.interface, engine
        self._host_index, self._host_count = host_of(hosts, group.rank), len(hosts)

    def path(self, dtype: torch.dtype) -> str:
        return f"TCP on {self._interface}"

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds

    def set_in_background(self, in_background: bool) -> None:
        self.core.set_in_background(in_background)

    def abort(self, error: RankError) -> None:
        """Makes every call raise `error`, even one that another thread is blocked in."""
        with contextlib.suppress(UsageError):  # a group that is closed has ended already
            self.core.abort(isinstance(error, WaitTimeoutError), str(error))

    def agree(self, call: str) -> bool:
        """Returns whether all ranks describe their call by the same text."""
        return self.core.agree(self._engine.core, call, self.timeout)

    def can_reduce(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.dtype in TYPES

    def all_reduce_if_agreed(self, call: str, tensor: Tensor, op: Op) -> bool:
        """Reduces `tensor` if all ranks give the same `call`, and returns whether they do.

        The tensor must be contiguous, and one for which `can_reduce` is true.
        """
        schedule = _schedule(self._host_index, self._host_count, tensor.numel(), tensor.itemsize)
        operands = tensor.data_ptr(), TYPES[tensor.dtype], OP_CODES[op]
        return self.core.all_reduce(self._engine.core, call, schedule, *operands, self.timeout)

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
        known = tensor if tensor.dtype in TYPES else as_bytes(tensor)
        return self.post(kind, known, TYPES[known.dtype], peer, tag)
