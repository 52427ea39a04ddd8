"""Breaks a step's time into data, compute, transfer, waiting, optimizer and other."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from statistics import median

from gradwire.results.job import JOB_PARTS
from gradwire.results.schema import PARTS
from gradwire.tracing.trace import Collective, StepTrace

# A collective's group and number, which are the same on all ranks.
CallKey = tuple[str, int | None]


def _blocked_seconds(calls: list[Collective]) -> dict[CallKey, float]:
    """Returns for how long each collective held up a rank, in its call and in any wait for it."""
    blocked: dict[CallKey, float] = defaultdict(float)
    for index, call in enumerate(calls):
        number = index if call.sequence is None else call.sequence
        blocked[call.group, number] += max(call.end - call.start, 0)
    return blocked


def _own_parts(trace: StepTrace, calls: list[Collective]) -> dict[str, float]:
    """Returns the seconds of each kind of phase, less those of the collectives inside it."""
    starts = [call.start for call in calls]
    totals = [0.0, *accumulate(call.end - call.start for call in calls)]
    parts = dict.fromkeys(JOB_PARTS, 0.0)
    for kind, start, end in trace.phases:
        blocked = totals[bisect_left(starts, end)] - totals[bisect_left(starts, start)]
        parts[kind] += max(end - start - blocked, 0)
    return parts


def split_step(ranks: Sequence[StepTrace]) -> tuple[list[dict[str, float]], dict[CallKey, float]]:
    """Returns each rank's seconds in each part of one step, and each collective's transfer.

    The rank that came last to a collective spent the least time in it. That much is transfer, and
    whatever more another rank spent there is waiting. So the ranks' clocks need not agree.
    """
    calls = [
        sorted((call for call in trace.collectives if call.blocking), key=lambda call: call.start)
        for trace in ranks
    ]
    blocked = [*map(_blocked_seconds, calls)]
    transfers: dict[CallKey, float] = {}
    for own in blocked:
        for key, seconds in own.items():
            transfers[key] = min(seconds, transfers.get(key, seconds))
    by_rank = []
    for trace, own_calls, own in zip(ranks, calls, blocked, strict=True):
        parts = _own_parts(trace, own_calls)
        parts["transfer"] = sum(transfers[key] for key in own)
        parts["waiting"] = max(sum(own.values()) - parts["transfer"], 0)
        parts["other"] = max(trace.seconds - sum(parts.values()), 0)
        by_rank.append(parts)
    return by_rank, transfers


def transfer_durations(ranks: Sequence[StepTrace]) -> dict[CallKey, float]:
    """Returns the whole transfer of each profiled collective, whether or not compute hid it.

    That is its shortest duration on any rank. Time in which two calls of one operation were both
    under way counts once, so that bytes over seconds is the rate of the link.
    """
    shortest: dict[CallKey, float] = {}
    # When each call ended on one of its ranks, with that rank and the operation.
    ends: dict[CallKey, tuple[float, tuple[int, str]]] = {}
    for trace in ranks:
        for call in trace.collectives:
            if call.ran:
                key, seconds = (call.group, call.sequence), max(call.ran[1] - call.ran[0], 0)
                shortest[key] = min(seconds, shortest.get(key, seconds))
                ends.setdefault(key, (call.ran[1], (trace.rank, call.op)))
    covered: dict[tuple[int, str], float] = {}
    for key in sorted(ends, key=lambda key: ends[key][0] - shortest[key]):
        end, lane = ends[key]
        until = covered.get(lane, end - shortest[key])
        shortest[key] = min(shortest[key], max(end - until, 0))
        covered[lane] = max(until, end)
    return shortest


def communication_and_waiting(ranks: Sequence[StepTrace]) -> list[tuple[float, float]]:
    """Returns for how long each rank's profiled collectives ran, and how much of that it waited.

    Time in which several were under way counts once, and as transfer if any was transferring.
    """
    runs = [{(c.group, c.sequence): c.ran for c in each.collectives if c.ran} for each in ranks]
    shortest: dict[CallKey, float] = {}
    for own in runs:
        for key, (start, end) in own.items():
            shortest[key] = min(end - start, shortest.get(key, end - start))
    found = []
    for own in runs:
        whole = _covered_seconds([*own.values()])
        moving = _covered_seconds([(end - shortest[key], end) for key, (_, end) in own.items()])
        found.append((whole, max(whole - moving, 0)))
    return found


def _covered_seconds(spans: list[tuple[float, float]]) -> float:
    total, until = 0.0, -math.inf
    for start, end in sorted(spans):
        total, until = total + max(end - max(start, until), 0), max(until, end)
    return total


def step_parts(traces: list[list[StepTrace]]) -> list[dict[str, float]]:
    """Returns each rank's median seconds in each part, from traces by rank and step."""
    steps = [split_step(ranks)[0] for ranks in zip(*traces, strict=True)]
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
