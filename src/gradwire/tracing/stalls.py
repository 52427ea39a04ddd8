"""Puts the diagnosis of a stalled job into words, for `watch` and for flight-recorder dumps."""

from collections import defaultdict
from collections.abc import Iterable

from gradwire.results.job import RankState, Stall
from gradwire.units import name_ranks

UNEVEN_FIX = (
    "If the ranks have different numbers of batches, use a DistributedSampler, or DDP's join(). "
    "Otherwise make every rank take the same branch, with tensors of the same size and type."
)
_MOST_NAMED, _MOST_STATES = 3, 16


def stall_of(
    opening: str,
    fix: str,
    at_fault: list[int],
    ranks: Iterable[tuple[int, str, list[str]]],
    is_mismatch: bool = False,
) -> Stall:
    """Returns a diagnosis in which the ranks that are in the same place are named together.

    `ranks` has each rank, what it is doing and its stack, with the most telling ranks first.
    """
    groups: defaultdict[tuple[str, tuple[str, ...]], list[int]] = defaultdict(list)
    for rank, doing, stack in ranks:
        groups[doing, tuple(stack)].append(rank)
    states = [
        RankState(ranks=r, doing=doing, stack=[*stack]) for (doing, stack), r in groups.items()
    ]
    sentences = [opening]
    for state in states[:_MOST_NAMED]:
        who = name_ranks(state.ranks)
        sentences.append(
            f"{'Each of ' + who if len(state.ranks) > 1 else who.capitalize()} {state.doing}."
        )
    return Stall(
        is_mismatch=is_mismatch,
        at_fault=tuple(sorted(at_fault)),
        message=" ".join(sentences),
        fix=fix,
        states=states[:_MOST_STATES],
    )
