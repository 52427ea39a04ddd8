"""Carries out an algorithm's steps with a backend's send and receive."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import Move, Step
from gradwire.comm.base import Comm, Op

COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}

# Algorithms keep to the upper half of the tags.
_FIRST_TAG = 16384


def _real(moves: tuple[Move, ...]) -> list[Move]:
    return [move for move in moves if move.stop > move.start]


def stepping(
    comm: Comm, members: Sequence[int], steps: list[Step], flat: Tensor, op: Op, lane: int = 0
) -> Iterator[None]:
    """Yields once in each step, while its messages are under way.

    The steps' rank i is `members[i]`. Reductions in flight at once need a `lane` each.
    """
    for step in steps:
        adds = _real(step.adds)
        arrivals: Sequence[Tensor] = ()
        if lengths := [move.stop - move.start for move in adds]:
            room = comm.scratch(("arrivals", lane), sum(lengths), flat.dtype)
            arrivals = room.split_with_sizes(lengths) if len(lengths) > 1 else [room]
        handles = comm.exchange(
            sends=[(flat[start:stop], members[peer]) for peer, start, stop in _real(step.sends)],
            receives=[
                *zip(arrivals, (members[move.peer] for move in adds), strict=True),
                *((flat[start:stop], members[peer]) for peer, start, stop in _real(step.takes)),
            ],
            tag=_FIRST_TAG + lane % _FIRST_TAG,
        )
        yield
        for handle in handles:
            handle.wait()
        for (_, start, stop), arrival in zip(adds, arrivals, strict=True):
            own = flat[start:stop]
            COMBINE[op](own, arrival, out=own)


def run_steps(comm: Comm, members: Sequence[int], steps: list[Step], flat: Tensor, op: Op) -> None:
    for _ in stepping(comm, members, steps, flat, op, lane=_FIRST_TAG - 1):
        pass
