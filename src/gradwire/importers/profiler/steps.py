"""Turns one rank's trace into `StepTrace`s.

With a GPU the steps are on the device's timeline. A moment on the host, such as the start of the
optimizer, counts from when the device had finished all that was launched before it.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np

from gradwire.errors import UsageError
from gradwire.importers.profiler.collectives import Call, find_calls
from gradwire.importers.profiler.device import Device
from gradwire.importers.profiler.events import TraceEvents
from gradwire.importers.profiler.intervals import Intervals
from gradwire.importers.profiler.json_stream import DistributedInfo, read_trace_file
from gradwire.importers.sources import Source
from gradwire.tracing.trace import SAME_INPUT, Collective, Phase, PhaseKind, StepTrace

_BACKWARD = ("backward", "gradient", "batch_norm")
# A GPU is idle for a few microseconds between any two kernels.
_SHORTEST_BLOCK_SECONDS = 5e-5


class _Window(NamedTuple):
    """Holds a step's number, and its start and end on the host."""

    number: int
    start: float
    end: float


@dataclass
class RankTrace:
    """Holds all that is kept of one file. The steps' ranks are yet to be set."""

    name: str
    distributed: DistributedInfo
    host: str
    boundary: str
    steps: list[StepTrace] = field(default_factory=list)
    device: dict[str, float] | None = None
    # The ranks in each of the steps' groups, or 0 where the trace does not say.
    group_sizes: dict[str, int] = field(default_factory=dict)
    has_sizes: bool = True
    has_operators: bool = True
    # Whether it called NCCL, but the profiler did not record the GPU.
    lacks_device: bool = False


def _windows(events: TraceEvents, work: Intervals) -> tuple[str, list[_Window]]:
    """Returns what marks the steps, as in `Job.boundary`, and the steps that have any work."""
    numbered = {
        int(found[1]): mark
        for mark in events.marks["step"]
        if (found := re.fullmatch(r"ProfilerStep#(\d{1,15})", mark.name))
    }
    windows = [_Window(number, m.start, m.end) for number, m in sorted(numbered.items())]
    # Leaving the profiler after its step() leaves one more mark, around next to nothing.
    usual = median([each.end - each.start for each in windows[:-1]] or [0])
    if windows and windows[-1].end - windows[-1].start < usual / 10:
        windows.pop()
    if windows:
        return "profiler", windows
    if not work:
        return "trace", []
    first, updates = float(work.starts[0]), events.marks["optimizer"]
    if not updates:
        return "trace", [_Window(0, first, float(work.ends[-1]))]
    # Of optimizers that step equally often, the last one ends the step.
    name = Counter(m.name for m in sorted(updates, key=lambda m: -m.end)).most_common(1)[0][0]
    own = Intervals.of(*zip(*((m.start, m.end) for m in updates if m.name == name), strict=True))
    ends = pairwise([first, *own.ends.tolist()])
    return "optimizer", [_Window(number, *span) for number, span in enumerate(ends)]


def _backward_passes(events: TraceEvents) -> Intervals:
    """Returns the backward passes. An operator between two of autograd's functions ends a pass."""
    functions, operators = events.times(*_BACKWARD), events.table("operator")
    if not functions:
        return functions
    # A loader's thread that pins memory runs operators at any time.
    threads = np.concatenate(
        [events.table(kind)[:, 2] for kind in ("optimizer", "step", *_BACKWARD)]
    )
    starts = np.sort(operators[np.isin(operators[:, 2], np.unique(threads)), 0])
    between = starts.searchsorted(functions.starts[1:]) - starts.searchsorted(
        functions.ends[:-1], "right"
    )
    is_new = between > 0
    return Intervals(functions.starts[np.r_[True, is_new]], functions.ends[np.r_[is_new, True]])


def _busy_host(events: TraceEvents, calls: list[Call]) -> Intervals:
    """Returns when the training loop's thread did its own work, in a trace without a GPU."""
    loop = next((m.thread for k in ("step", "optimizer", "call") for m in events.marks[k]), None)
    rows = np.concatenate([events.table(kind) for kind in ("operator", *_BACKWARD)])
    rows = rows if loop is None else rows[rows[:, 2] == loop]
    # An operator with a collective in it may spend its time waiting. Those inside it still count.
    marks = np.sort(np.r_[events.table("call")[:, 0], events.table("wait")[:, 0]])
    rows = rows[marks.searchsorted(rows[:, 0]) == marks.searchsorted(rows[:, 1])]
    own = Intervals.of(rows[:, 0], rows[:, 1]) | events.times("call", "data", thread=loop)
    inside = [call for call in calls if call.works_in_call]
    return own - Intervals.of([c.called for c in inside], [c.returned for c in inside])


def _kind_of_call(call: Call) -> str:
    """Returns what a call has in common with the same call on the other ranks."""
    details = call.details
    # Where the group is unknown, the size tells the calls of different groups apart.
    size = details.bytes if details.op in SAME_INPUT and not details.group else ""
    return f"{details.group}|{details.op}|{size}"


class _StepBuilder:
    """Holds a trace's timelines, and cuts steps out of them."""

    def __init__(self, events: TraceEvents) -> None:
        self.device = device = Device(events)
        self.calls = find_calls(events, device)
        self._called = [call.called for call in self.calls]
        self._data, self._optimizer = events.times("data"), events.times("optimizer")
        self._passes = _backward_passes(events)
        self.operators = events.times("operator", *_BACKWARD)
        self.work = self.operators | self._data | self._optimizer | events.times("gloo", "call")
        self.work = self.work or device.busy
        # The times at which the rank did none of its own work.
        self._idle = ~(device.busy if device.is_present else _busy_host(events, self.calls))

    def _phases(self, window: _Window) -> list[Phase]:
        """Returns the step's phases. A forward pass begins where the phase before it ended."""
        data, optimizer, passes = (
            each.within(window.start, window.end)
            for each in (self._data, self._optimizer, self._passes)
        )
        ends = passes.ends if passes or optimizer else self.operators.within(*window[1:]).ends[-1:]
        edges = np.sort(np.r_[window.start, optimizer.starts, optimizer.ends, ends])
        compute = Intervals.of(edges[np.maximum(edges.searchsorted(ends) - 1, 0)], ends) - data
        kinds: dict[PhaseKind, Intervals] = {
            "data": data,
            "compute": compute,
            "optimizer": optimizer - compute - data,
        }
        done = self.device.own_work_done
        return [Phase(kind, done(a), done(b)) for kind, spans in kinds.items() for a, b in spans]

    def _stalls(self, start: float, end: float) -> list[tuple[float, float]]:
        """Returns the times up to `end` for which a collective that ended then held the rank up.

        A pause after which the rank went on with much of its own work was not for the collective.
        """
        idle = self._idle.within(start, end)
        lengths = idle.ends - idle.starts
        work_after = end - idle.starts - np.cumsum(lengths[::-1])[::-1]
        return [*Intervals(idle.starts[work_after <= lengths], idle.ends[work_after <= lengths])]

    def _waits_for_buckets(
        self, buckets: list[tuple[float, float, Collective]], others: Intervals
    ) -> Iterator[tuple[float, float, Collective]]:
        """Yields the times in which one backward pass may have waited for DDP's buckets.

        DDP waits for them all together, once the last is ready. A communication hook's kernels
        follow each bucket, so the last may look ready only when the others are done. Until then
        they hold the rank up whenever its GPU has work queued and runs none, unless that is during
        one of the `others` collectives.
        """
        starts, ends, (*_, last) = zip(*buckets, strict=True)
        blocked = self.device.blocked.within(min(starts), last.start) & Intervals.of(starts, ends)
        yield from ((a, b, last) for a, b in blocked - others if b - a >= _SHORTEST_BLOCK_SECONDS)
        yield last.start, max(ends), last

    def _waits(
        self, calls: list[tuple[Call, Collective]], start: float, end: float
    ) -> Iterator[Collective]:
        """Yields the times for which the step's collectives held it up, none of them twice."""
        spans: list[tuple[float, float, Collective]] = []
        passes: defaultdict[int, list[tuple[float, float, Collective]]] = defaultdict(list)
        for call, launch in calls:
            is_bucket = launch.role == "ddp" and launch.op == "allreduce" and not call.works_in_call
            if call.ran:
                (passes[launch.backward_pass] if is_bucket else spans).append((*call.ran, launch))
        others = Intervals.of([span[0] for span in spans], [span[1] for span in spans])
        for buckets in passes.values():
            spans += self._waits_for_buckets(buckets, others)
        for first, last, launch in sorted(spans, key=lambda span: span[0]):
            for stall in self._stalls(max(first, start), min(last, end)):
                yield launch._replace(op="wait", start=stall[0], end=stall[1], bytes=None, ran=None)
                start = stall[1]

    def _launches(self, window: _Window, sizes: dict[str, int]) -> list[tuple[Call, Collective]]:
        """Returns the step's calls, each with the identity that it has on all ranks.

        Few traces number their calls, so the ranks' calls are matched by their order among those
        of the same kind, if the ranks have as many of them.
        """
        calls = self.calls[
            bisect_left(self._called, window.start) : bisect_left(self._called, window.end)
        ]
        counts, seen = Counter(map(_kind_of_call, calls)), Counter[str]()
        passes, found = self._passes.within(window.start, window.end).starts, []
        for call in calls:
            details, kind = call.details, _kind_of_call(call)
            group = f"{kind}|{counts[kind]}"
            seen[group] += 1
            sizes[group] = 2 if details.op in ("send", "recv") else details.group_size
            # The call may wait for the work before it, and then in a queue of other calls.
            ready = self.device.own_work_done(call.called)
            ready = min(ready, call.ran[0]) if call.ran else ready
            launch = Collective(
                op=details.op,
                start=ready,
                end=ready,
                bytes=details.bytes or 0,
                group=group,
                sequence=seen[group],
                site=call.site,
                role=call.role,
                backward_pass=int(passes.searchsorted(call.called, "right")),
                element_bytes=details.element_bytes,
                ran=call.ran,
            )
            found.append((call, launch))
        return found

    def step(self, window: _Window, sizes: dict[str, int]) -> StepTrace:
        """Returns one step, and adds the sizes of its groups to `sizes`."""
        start, end = self.device.all_done(window.start), self.device.all_done(window.end)

        def relative(time: float) -> float:
            return min(max(time, start), end) - start

        phases = [Phase(kind, relative(a), relative(b)) for kind, a, b in self._phases(window)]
        edges = sorted({time for phase in phases for time in phase[1:]})
        calls = self._launches(window, sizes)
        collectives = [
            launch._replace(
                start=relative(launch.start),
                end=relative(launch.end),
                ran=launch.ran and (launch.ran[0] - start, launch.ran[1] - start),
            )
            for _, launch in calls
        ]
        # A wait is taken out of the phase in which it starts, so none may reach into the next.
        shows_waits = self.device.is_present or self.operators.within(window.start, window.end)
        for wait in self._waits(calls, start, end) if shows_waits else ():
            first, last = relative(wait.start), relative(wait.end)
            cuts = [first, *edges[bisect_right(edges, first) : bisect_left(edges, last)], last]
            collectives += [wait._replace(start=a, end=b) for a, b in pairwise(cuts)]
        return StepTrace(
            source="profiler",
            rank=0,
            step=window.number,
            start=start,
            seconds=end - start,
            phases=sorted(
                (each for each in phases if each.end > each.start), key=lambda p: p.start
            ),
            collectives=collectives,
            backward_passes=len(self._passes.within(window.start, window.end)),
        )


def keep_sends_apart(step: StepTrace) -> None:
    """Gives a rank's sends and receives groups of their own, so that none is matched."""
    step.collectives = [
        call._replace(group=f"{call.group}|{step.rank}")
        if "|send|" in call.group or "|recv|" in call.group
        else call
        for call in step.collectives
    ]


def read_rank_trace(source: Source) -> RankTrace:
    """Reads one trace file into its steps and its device totals."""
    events = TraceEvents(source.name)
    header = read_trace_file(source, events.add)
    builder = _StepBuilder(events)
    boundary, windows = _windows(events, builder.work)
    if not windows:
        raise UsageError(
            f"{source.name} has none of torch.profiler's events; give a trace that "
            "export_chrome_trace() wrote after some steps had run"
        )
    trace = RankTrace(
        source.name, header.distributed or DistributedInfo(), header.host_name, boundary
    )
    trace.steps = [builder.step(window, trace.group_sizes) for window in windows]
    trace.device, trace.has_operators = (
        builder.device.totals(),
        bool(builder.operators.within(windows[0].start, windows[-1].end)),
    )
    trace.has_sizes = all(call.details.bytes is not None for call in builder.calls)
    trace.lacks_device = bool(events.marks["nccl"]) and not builder.device.is_present
    return trace
