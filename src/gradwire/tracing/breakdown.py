"""Breaks a step's time into data, compute, transfer, waiting and optimizer."""

from statistics import median

from gradwire.results.schema import PARTS
from gradwire.tracing.trace import StepTrace


def _parts_of_one_step(ranks: tuple[StepTrace, ...]) -> list[dict[str, float]]:
    """Returns each rank's seconds in each part.

    The rank that came last to a collective spent the least time in it. That much is transfer, and
    whatever more another rank spent there is waiting.
    """
    blocking = [[call for call in trace.collectives if call.blocking] for trace in ranks]
    matched = zip(*blocking, strict=False)
    transfer = sum(min(call.end - call.start for call in calls) for calls in matched)
    by_rank = []
    for trace, calls in zip(ranks, blocking, strict=True):
        parts = dict.fromkeys(PARTS, 0.0)
        parts["transfer"] = transfer
        parts["waiting"] = max(0.0, sum(call.end - call.start for call in calls) - transfer)
        for kind, start, end in trace.phases:
            blocked = sum(call.end - call.start for call in calls if start <= call.start < end)
            parts[kind] += end - start - blocked
        by_rank.append(parts)
    return by_rank


def step_parts(traces: list[list[StepTrace]]) -> list[dict[str, float]]:
    """Returns each rank's median seconds in each part, from traces by rank and step."""
    steps = [_parts_of_one_step(ranks) for ranks in zip(*traces, strict=True)]
    return [
        {part: median(step[rank][part] for step in steps) for part in PARTS}
        for rank in range(len(traces))
    ]


def _communication_seconds(trace: StepTrace) -> float:
    """Returns how long the rank's collectives took in one step."""
    calls = trace.collectives
    if all(call.blocking for call in calls):
        return sum(call.end - call.start for call in calls)
    # Bytes also move between the calls of a background thread.
    return max(call.end for call in calls) - min(call.start for call in calls)


def exchange_time(traces: list[list[StepTrace]]) -> float:
    """Returns what a step's communication takes alone, from traces by rank and repeat.

    The traces have no compute. The quickest rank counts, since the others also waited for it.
    """
    return median(min(map(_communication_seconds, ranks)) for ranks in zip(*traces, strict=True))
