"""Writes one step of each case in Chrome's trace format, which Perfetto opens."""

from itertools import count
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
