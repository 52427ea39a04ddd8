"""Carries out an algorithm's steps with a backend's send and receive."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import Message, Step
from gradwire.comm.base import Comm, Op

COMBINE: dict[Op, Callable[..., Tensor]] = {
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}

# Algorithms keep to the upper half of the tags.
_FIRST_TAG = 16384


def _nonempty(messages: tuple[Message, ...]) -> list[Message]:
    return [message for message in messages if message.stop > message.start]


def iterate_steps(
    comm: Comm, members: Sequence[int], steps: list[Step], flat: Tensor, op: Op, slot: int = 0
) -> Iterator[None]:
    """Runs `steps` on `flat`, and yields once in each step, while its messages are in flight.

    The steps' rank i is `members[i]`. Reductions in flight at once need a `slot` each.
    """
    for step in steps:
        adds = _nonempty(step.adds)
        arrivals: Sequence[Tensor] = ()
        if lengths := [message.stop - message.start for message in adds]:
            buffer = comm.scratch(("arrivals", slot), sum(lengths), flat.dtype)
            arrivals = buffer.split_with_sizes(lengths) if len(lengths) > 1 else [buffer]
        sends = [(flat[m.start : m.stop], members[m.peer]) for m in _nonempty(step.sends)]
        receives = [*zip(arrivals, (members[m.peer] for m in adds), strict=True)]
        receives += [(flat[m.start : m.stop], members[m.peer]) for m in _nonempty(step.overwrites)]
        handles = comm.exchange(sends, receives, tag=_FIRST_TAG + slot % _FIRST_TAG)
        yield
        for handle in handles:
            handle.wait()
        for (_, start, stop), arrival in zip(adds, arrivals, strict=True):
            own = flat[start:stop]
            COMBINE[op](own, arrival, out=own)


def run_steps(comm: Comm, members: Sequence[int], steps: list[Step], flat: Tensor, op: Op) -> None:
    """Runs `steps` on `flat` to their end. The steps' rank i is `members[i]`."""
    for _ in iterate_steps(comm, members, steps, flat, op, slot=_FIRST_TAG - 1):
        pass
