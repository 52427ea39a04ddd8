"""Runs the collectives that `--op` names, other than all-reduce, on a rank.

As in nccl-tests, a size is that of the larger of a rank's input and output, the root is rank 0, and
in `sendrecv` each rank sends to the next while it receives from the previous.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.benchmarks.allreduce.worker import Setup
from gradwire.comm.base import Comm
from gradwire.harness.arena import slice_arena
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation, RankSamples, get_comm, time_operation
from gradwire.launch.rank import Rank

_ROOT = 0


class _Part(NamedTuple):
    """Says what a part of an output must hold: the sum of one part of these ranks' inputs."""

    ranks: tuple[int, ...]
    input_part: int = 0


class _Layout(NamedTuple):
    """Describes one rank's side of a collective."""

    # It takes the output and the input.
    call: Callable[[Tensor, Tensor], object]
    input_parts: int
    # It is empty on a rank that gets no output.
    expected: list[_Part]
    in_place: bool = False


def _send_and_receive(comm: Comm, received: Tensor, sent: Tensor) -> None:
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    if comm.size == 1:
        received.copy_(sent)
        return
    for handle in comm.exchange([(sent, after)], [(received, before)], tag=0):
        handle.wait()


def _layout(op: str, comm: Comm) -> _Layout:
    rank, size, everyone = comm.rank, comm.size, tuple(range(comm.size))
    from_each, is_root = [_Part((peer,)) for peer in everyone], rank == _ROOT
    return {
        "allgather": _Layout(comm.all_gather, 1, from_each),
        "reduce_scatter": _Layout(comm.reduce_scatter, size, [_Part(everyone, rank)]),
        "alltoall": _Layout(comm.all_to_all, size, [_Part((peer,), rank) for peer in everyone]),
        "broadcast": _Layout(lambda t, _: comm.broadcast(t, _ROOT), 1, [_Part((_ROOT,))], True),
        "reduce": _Layout(lambda t, _: comm.reduce(t, _ROOT), 1, [_Part(everyone)] * is_root, True),
        "gather": _Layout(partial(comm.gather, root=_ROOT), 1, from_each * is_root),
        "scatter": _Layout(partial(comm.scatter, root=_ROOT), size, [_Part((_ROOT,), rank)]),
        "sendrecv": _Layout(partial(_send_and_receive, comm), 1, [_Part(((rank - 1) % size,))]),
    }[op]


def _parts(tensors: list[Tensor], count: int) -> list[list[Tensor]]:
    """Cuts each tensor into `count` parts, and returns all the first parts, then the second..."""
    return [[each.view(count, -1)[part] for each in tensors] for part in range(count)]


class _Collective(Operation):
    """Runs one collective on a batch of tensors, and checks every part of its outputs."""

    def __init__(self, rank: Rank, setup: Setup, op: str) -> None:
        group, dtype = rank.group, getattr(torch, setup.dtype)
        comm, (count,) = get_comm(rank, setup.backend, setup.variant), setup.counts
        self.path, self._layout = comm.path(dtype), (layout := _layout(op, comm))

        def pattern(ranks: tuple[int, ...]) -> Pattern:
            make = partial(Pattern.of_ranks, [*ranks], group.size, dtype, group.device)
            return rank.cached(("pattern", ranks, setup.dtype), make)

        def tensors(use: str, is_share: bool) -> list[Tensor]:
            allocate = partial(torch.zeros, setup.arena, dtype=dtype, device=group.device)
            arena = rank.cached((use, setup.dtype, setup.arena), allocate)
            return slice_arena(arena, [count // group.size if is_share else count] * setup.batch)

        inputs = outputs = tensors("ordinary", op in ("allgather", "gather"))
        if not layout.in_place:
            outputs = tensors("outputs", op in ("reduce_scatter", "scatter"))
        self._outputs, self._pairs = outputs, [*zip(outputs, inputs, strict=True)]
        self._own, self._inputs = pattern((group.rank,)), _parts(inputs, layout.input_parts)
        self._checks = [
            (pattern(part.ranks), part.input_part, views)
            for part, views in zip(
                layout.expected, _parts(outputs, len(layout.expected)), strict=True
            )
        ]

    def _number(self, sample: int, input_part: int) -> int:
        """Returns a number that gives each part of each sample different values."""
        return sample * self._layout.input_parts + input_part

    def prepare(self, sample: int) -> None:
        for output in self._outputs:  # another backend may have left the right answer there
            output.zero_()
        for part, views in enumerate(self._inputs):
            self._own.fill(views, self._number(sample, part))

    def calls(self) -> list[Call]:
        return [(partial(self._layout.call, output), input_) for output, input_ in self._pairs]

    def validate(self, sample: int) -> str | None:
        for index, (pattern, input_part, views) in enumerate(self._checks):
            if fault := pattern.validate(views, self._number(sample, input_part)):
                return f"in part {index}, {fault}" if len(self._checks) > 1 else fault
        return None


def sample_other_op(rank: Rank, setup: Setup, op: str, first: int, count: int) -> RankSamples:
    operation = rank.cached((setup, op), lambda: _Collective(rank, setup, op))
    return time_operation(rank, operation, first, count)
