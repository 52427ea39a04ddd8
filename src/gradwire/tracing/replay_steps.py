"""Keeps a bounded sample of a job's steps, in the form in which `predict` replays them.

A kept step separates each rank's own work from the communication. It has the moments, in that own
work, at which the rank starts each collective and needs its result, and each collective's transfer.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter
from statistics import fmean, median_low
from typing import NamedTuple

from gradwire.comm.algorithms.traffic import DEFAULT_LATENCY
from gradwire.results.job import ReplayCall, ReplayRank, ReplayStep
from gradwire.tracing.breakdown import CallKey, transfer_durations
from gradwire.tracing.trace import SMALL_BYTES, Collective, StepTrace

# These bound the result's size. An event is one call or one wait on one rank.
_MOST_STEPS, _MOST_EVENTS, _MOST_RANKS = 128, 24_000, 8
# A rank may leave these before the others have come.
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class _RankCalls(NamedTuple):
    """Holds one rank's replayed calls in a step, and the times for which they held it up."""

    trace: StepTrace
    launches: list[Collective]
    # Each stall is a wait, or a call that itself lasts until the collective is over.
    stalls: list[Collective]


def _key(call: Collective) -> CallKey:
    return call.group, call.sequence


def _rank_calls(trace: StepTrace, is_replayed: Callable[[Collective], bool]) -> _RankCalls:
    """Returns the rank's calls. A backend either works inside each call, or in the background."""
    calls = [*filter(is_replayed, trace.collectives)]
    launches = [call for call in calls if call.bytes is not None]
    keys = {*map(_key, launches)}
    waits = [call for call in calls if call.bytes is None and call.blocking and _key(call) in keys]
    blocking = [call for call in launches if call.blocking]
    works_in_call = sum(c.end - c.start for c in blocking) > sum(c.end - c.start for c in waits)
    stalls = waits + blocking * works_in_call
    return _RankCalls(trace, launches, sorted(stalls, key=lambda call: call.start))


def _own_work(own: _RankCalls, start: float, parts: dict[str, float]) -> ReplayRank:
    """Returns the rank's calls on a clock that stops during its stalls."""
    starts = [call.start for call in own.stalls]
    stalled = [0.0, *accumulate(max(call.end - call.start, 0) for call in own.stalls)]

    def own_time(time: float) -> float:
        count = bisect_right(starts, time)
        rest = max(own.stalls[count - 1].end - time, 0) if count else 0
        return round(max(time - stalled[count] + rest, 0), 7)

    seconds = own_time(own.trace.seconds)
    needed = {_key(call): own_time(call.start) for call in own.stalls}
    updates = [own_time(phase.start) for phase in own.trace.phases if phase.kind == "optimizer"]
    launches, waits = [own_time(call.start) for call in own.launches], []
    for call, launch in zip(own.launches, launches, strict=True):
        # A call that never held the rank up is needed by the optimizer at the latest.
        ended = own_time(call.ran[1]) if call.ran else launch
        latest = min((time for time in updates if time >= ended), default=seconds)
        waits.append(max(needed.get(_key(call), latest), launch))
    return ReplayRank(
        rank=own.trace.rank,
        start=round(start, 7),
        launches=launches,
        waits=waits,
        seconds=seconds,
        batch_seconds=min(round(parts["data"] + parts["compute"], 7), seconds),
    )


def _starts(ranks: Sequence[_RankCalls]) -> list[float]:
    """Returns how long after the earliest rank each began the step, although their clocks differ.

    Ranks leave a collective together, and most surely the one that held them all up for longest.
    """
    spans = [
        {
            **{_key(call): (call.start, call.end) for call in own.stalls},
            **{_key(call): call.ran for call in own.launches if call.ran},
        }
        for own in ranks
    ]
    shared = [
        [own[_key(call)] for own in spans]
        for call in ranks[0].launches
        if call.op not in _ROOTED and all(_key(call) in own for own in spans)
    ]
    longest = max(shared, key=lambda each: min(end - start for start, end in each), default=None)
    ends = [end for _, end in longest] if longest else [0.0] * len(ranks)
    return [max(ends) - end for end in ends]


def _transfers_from_stalls(ranks: Sequence[_RankCalls]) -> list[float]:
    """Returns each call's transfer where no profiler timed it, from when the ranks' stalls ended.

    The calls up to one that is waited for share the link. Their rate is the least at which each
    call, and all that follow it, fit between its start on the last rank and the end of that wait.
    """
    ends = [{_key(call): call.end for call in own.stalls} for own in ranks]
    calls = ranks[0].launches
    seconds, first = [0.0] * len(calls), 0
    for last, call in enumerate(calls):
        if not all(_key(call) in each for each in ends):
            continue
        per_byte, later_bytes = float("inf"), 0
        for index in range(last, first - 1, -1):
            later_bytes += calls[index].bytes or 1
            pairs = zip(ranks, ends, strict=True)
            window = min(end[_key(call)] - own.launches[index].start for own, end in pairs)
            per_byte = min(per_byte, max(window, 0) / later_bytes)
        for index in range(first, last + 1):
            seconds[index] = per_byte * (calls[index].bytes or 1)
        first = last + 1
    return seconds


def _replay_calls(calls: list[Collective], transfers: list[float]) -> list[ReplayCall]:
    """Returns the calls with their transfers split up. A small call's time is all latency."""
    pairs = [*zip(calls, transfers, strict=True)]
    small = [seconds for call, seconds in pairs if (call.bytes or 0) <= SMALL_BYTES]
    usual, found = median_low(small or [DEFAULT_LATENCY]), []
    for call, seconds in pairs:
        nbytes = call.bytes or 0
        latency = seconds if nbytes <= SMALL_BYTES else min(usual, seconds / 2)
        times = round(latency, 8), round(seconds - latency, 8)
        found.append(
            ReplayCall(
                call.op, nbytes, call.element_bytes, call.role, max(call.backward_pass, 0), *times
            )
        )
    return found


def replay_step(
    traces: Sequence[StepTrace], parts: Sequence[dict[str, float]], is_world: Callable[[str], bool]
) -> ReplayStep | None:
    """Returns a step for replaying, or None if its ranks did not all make the same calls.

    Of many ranks it keeps those that wait least, which set the pace, and two that are on time.
    """
    order = sorted(range(len(traces)), key=lambda index: parts[index]["waiting"])
    kept = sorted({*order[: _MOST_RANKS - 2], order[len(order) // 2], order[-1]})
    kept = kept if len(order) > _MOST_RANKS else sorted(order)

    def is_replayed(call: Collective) -> bool:
        return call.op not in ("send", "recv") and is_world(call.group)

    ranks = [_rank_calls(traces[index], is_replayed) for index in kept]
    calls = ranks[0].launches
    if any([*map(_key, own.launches)] != [*map(_key, calls)] for own in ranks):
        return None
    if any(call.ran for call in calls):
        durations = transfer_durations(traces)
        transfers = [durations.get(_key(call), 0) for call in calls]
    else:
        transfers = _transfers_from_stalls(ranks)
    return ReplayStep(
        seconds=fmean(own.trace.seconds for own in ranks),
        backward_passes=max(traces[0].backward_passes, 0),
        calls=_replay_calls(calls, transfers),
        ranks=[*map(_own_work, ranks, _starts(ranks), (parts[index] for index in kept))],
        fixed_seconds=fmean(
            sum(
                max(c.end - c.start, 0)
                for c in own.trace.collectives
                if c.blocking and not is_replayed(c)
            )
            for own in ranks
        ),
    )


class _Kept(NamedTuple):
    """Holds a kept step. It is converted only when needed, as that takes time from the job."""

    draw: float
    events: int
    converted: Callable[[], ReplayStep | None]


class StepSample:
    """Keeps steps from all over a run, and thins them out whenever there are too many."""

    def __init__(self, is_world: Callable[[str], bool]) -> None:
        """`is_world` says whether a group has all ranks."""
        self._is_world = is_world
        self._share = 1.0
        self._offered = self._events = 0
        self._kept: list[_Kept] = []

    def offer(self, traces: Sequence[StepTrace], parts: Sequence[dict[str, float]]) -> None:
        """Keeps the step if it is its turn. `parts` are its ranks' parts."""
        # Multiples of the golden ratio spread evenly, and never fall in step with an epoch.
        draw, self._offered = self._offered * 0.6180339887498949 % 1, self._offered + 1
        if draw >= self._share:
            return
        convert: Callable[[], ReplayStep | None] = partial(
            replay_step, traces, parts, self._is_world
        )
        if len(traces) > _MOST_RANKS:  # all of their traces would take too much memory
            convert = partial(lambda step: step, convert())
        events = len(traces[0].collectives) * min(len(traces), _MOST_RANKS)
        self._kept.append(_Kept(draw, events, convert))
        self._events += events
        if len(self._kept) > _MOST_STEPS or (self._events > _MOST_EVENTS and len(self._kept) > 1):
            self._kept.sort(key=itemgetter(0))
            self._share, events, _ = self._kept.pop()
            self._events -= events

    def steps(self) -> list[ReplayStep]:
        return [step for each in self._kept if (step := each.converted())]
