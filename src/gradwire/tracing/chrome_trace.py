"""One step of each case as a Chrome trace, which Perfetto opens."""

from dataclasses import dataclass
from itertools import count
from typing import Any

from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.units import counted, format_size


@dataclass(frozen=True)
class Event:
    name: str
    # In seconds.
    start: float
    end: float
    bytes: int | None = None
    background: bool = False


@dataclass(frozen=True)
class Track:
    measurement: Measurement
    # By rank.
    events: list[list[Event]]


def chrome_trace(tracks: list[Track]) -> dict[str, Any]:
    """A case is a process, and its ranks are that process's threads."""
    found: list[dict[str, Any]] = []
    # Viewers take thread numbers to be unique over all processes.
    threads = count(len(tracks) + 1)
    for case, track in enumerate(tracks, start=1):
        row = track.measurement
        title = f"{name_of(row)}, {format_size(row.bytes)} on {counted(row.ranks, 'rank')}"
        found.append({"ph": "M", "name": "process_name", "pid": case, "args": {"name": title}})
        for rank, events in enumerate(track.events):
            for background in sorted({event.background for event in events}):
                lane, name = {"pid": case, "tid": next(threads)}, f"rank {rank}"
                name += ", in the background" * background
                found.append({"ph": "M", "name": "thread_name", **lane, "args": {"name": name}})
                for event in sorted(events, key=lambda event: event.start):
                    if event.background == background:
                        timing = {"ts": event.start * 1e6, "dur": (event.end - event.start) * 1e6}
                        args = {} if event.bytes is None else {"bytes": event.bytes}
                        found.append(
                            {"ph": "X", "name": event.name, **lane, **timing, "args": args}
                        )
    return {"traceEvents": found, "displayTimeUnit": "ms"}
