"""Writes steps in Chrome's trace format, which Perfetto opens."""

from itertools import count
from statistics import median
from typing import Any, NamedTuple

from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.tracing.trace import StepTrace
from gradwire.units import counted, format_size


class TracedCase(NamedTuple):
    """Holds a case, and the same step of it on each of its ranks."""

    measurement: Measurement
    traces: list[StepTrace]


def _event(name: str, start: float, end: float, nbytes: int | None = None) -> dict[str, Any]:
    """Returns a span as a trace event, whose times are in microseconds."""
    args = {} if nbytes is None else {"bytes": nbytes}
    return {"ph": "X", "name": name, "ts": start * 1e6, "dur": (end - start) * 1e6, "args": args}


def _events_by_thread(trace: StepTrace) -> dict[str, list[dict[str, Any]]]:
    """Returns a rank's events by the name of their thread, with background calls on their own."""
    main = f"rank {trace.rank}"
    threads = {main: [_event(*phase) for phase in trace.phases]}
    for call in trace.collectives:
        thread = main if call.blocking else f"{main}, in the background"
        threads.setdefault(thread, []).append(_event(call.op, call.start, call.end, call.bytes))
    return threads


def chrome_trace(cases: list[TracedCase]) -> dict[str, Any]:
    """Returns a trace in which each case is a process, and its ranks are that process's threads."""
    events: list[dict[str, Any]] = []
    # Viewers take thread numbers to be unique over all processes.
    thread_ids = count(len(cases) + 1)
    for pid, (row, traces) in enumerate(cases, start=1):
        title = f"{name_of(row)}, {format_size(row.bytes)} on {counted(row.ranks, 'rank')}"
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}})
        for trace in traces:
            for name, spans in _events_by_thread(trace).items():
                ids = {"pid": pid, "tid": next(thread_ids)}
                events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": name}})
                events += [span | ids for span in sorted(spans, key=lambda span: span["ts"])]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _clock_offsets(traces: list[StepTrace]) -> dict[int, float]:
    """Returns what to add to each rank's times to put them on the clock of the lowest rank.

    Ranks leave a collective at about the same moment, whenever they entered it.
    """
    ends: dict[int, dict[object, float]] = {}
    step_ends: dict[int, dict[object, float]] = {}
    for trace in traces:
        step_ends.setdefault(trace.rank, {})[trace.step] = trace.start + trace.seconds
        ends.setdefault(trace.rank, {}).update(
            ((call.group, call.sequence), trace.start + call.end)
            for call in trace.collectives
            if call.op == "wait"
        )

    def differences(times: dict[int, dict[object, float]], rank: int) -> list[float]:
        base = times[min(times)]
        return [base[key] - time for key, time in times[rank].items() if key in base]

    return {r: median(differences(ends, r) or differences(step_ends, r) or [0]) for r in ends}


def job_trace(traces: list[StepTrace]) -> dict[str, Any]:
    """Returns a trace of a job's steps, in which each rank is a process."""
    offsets, events = _clock_offsets(traces), list[dict[str, Any]]()
    origin = min((trace.start + offsets[trace.rank] for trace in traces), default=0)
    threads = ("steps", "phases", "collectives", "background collectives", "garbage collection")
    for rank in sorted(offsets):
        ids = {"ph": "M", "pid": rank + 1}
        events.append({**ids, "name": "process_name", "args": {"name": f"rank {rank}"}})
        for tid, name in enumerate(threads, start=len(threads) * rank + 1):
            events.append({**ids, "name": "thread_name", "tid": tid, "args": {"name": name}})
    for trace in traces:
        spans = [(0, _event(f"step {trace.step + 1}", 0, trace.seconds))]
        spans += [(1, _event(*phase)) for phase in trace.phases]
        for call in trace.collectives:
            event = _event(call.op, call.start, call.end, call.bytes)
            event["args"]["line"] = call.site
            spans.append((2 if call.blocking else 3, event))
        spans += [(4, _event("garbage collection", *pause)) for pause in trace.gc_pauses]
        shift = (trace.start + offsets[trace.rank] - origin) * 1e6
        for thread, event in spans:
            ids = {"pid": trace.rank + 1, "tid": len(threads) * trace.rank + 1 + thread}
            events.append(event | ids | {"ts": event["ts"] + shift})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
