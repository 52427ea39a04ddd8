"""Matches a GPU's events with the host's calls that launched them, and adds up their times."""

from typing import NamedTuple

import numpy as np

from gradwire.importers.profiler.events import TraceEvents
from gradwire.importers.profiler.intervals import Intervals, Times


class _Work(NamedTuple):
    """Holds one kind of device event, with the time and the thread of each one's launch."""

    starts: Times
    ends: Times
    # NaN where the trace lacks the launch.
    launched: Times
    threads: Times
    correlations: Times

    @property
    def times(self) -> Intervals:
        """Returns when it ran. As in the totals, only what the trace saw launched counts."""
        seen = ~np.isnan(self.launched)
        return Intervals.of(self.starts[seen], self.ends[seen])


def _queued(compute: _Work, streams: Times) -> Intervals:
    """Returns when the busiest stream had a kernel that was launched, and had not started."""
    if not len(streams):
        return Intervals.of([], [])
    busiest = np.bincount(streams.astype(int), compute.ends - compute.starts).argmax()
    own = (streams == busiest) & ~np.isnan(compute.launched)
    return Intervals.of(compute.launched[own], compute.starts[own])


class Clock:
    """Says when the device had finished all that the host had launched by a given time."""

    def __init__(self, works: list[_Work], first_correlation: float) -> None:
        # Work with a lower number than any launch was launched before the trace began.
        launched = np.concatenate(
            [np.where(w.correlations < first_correlation, -np.inf, w.launched) for w in works]
        )
        seen = ~np.isnan(launched)
        order = np.argsort(launched[seen], kind="stable")
        self._launched = launched[seen][order]
        self._done = np.maximum.accumulate(np.concatenate([w.ends for w in works])[seen][order])

    def __call__(self, host_time: float) -> float:
        count = self._launched.searchsorted(host_time)
        return max(host_time, float(self._done[count - 1])) if count else host_time


class Device:
    """Holds what ran on a trace's GPU. It is empty for a trace without one."""

    def __init__(self, events: TraceEvents) -> None:
        launches = events.table("launch")
        launches = launches[launches[:, 2] > 0]
        launches = np.r_[launches[np.argsort(launches[:, 2])], [[np.nan, np.nan, np.inf]]]

        def work(kind: str) -> _Work:
            starts, ends, correlations = events.table(kind).T
            found = launches[launches[:, 2].searchsorted(correlations)]
            found[found[:, 2] != correlations] = np.nan
            return _Work(starts, ends, found[:, 0], found[:, 1], correlations)

        compute, copies, self.communication = map(work, ("compute", "copy", "communication"))
        self._computing, self._communicating = compute.times, self.communication.times
        # The times at which the device did the rank's own work.
        self.busy = self._computing | copies.times
        # The times at which it did none, although the host had launched some.
        self.blocked = _queued(compute, np.asarray(events.streams)) - self.busy
        self.is_present = bool(self.busy or self._communicating)
        first = launches[0, 2] if self.is_present else -np.inf
        self.own_work_done = Clock([compute, copies], first)
        self.all_done = Clock([compute, copies, self.communication], first)

    def totals(self) -> dict[str, float] | None:
        """Returns the seconds of each of `DEVICE_TOTALS`, or None if there is no device."""
        if not self.is_present:
            return None
        anything = self.busy | self._communicating
        span = float(anything.ends[-1] - anything.starts[0])
        compute, communication = self._computing.length, self._communicating.length
        either = (self._computing | self._communicating).length
        return {
            "span": span,
            "compute": compute,
            "communication": communication,
            "overlap": max(compute + communication - either, 0),
            "idle": max(span - anything.length, 0),
        }
