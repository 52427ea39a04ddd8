"""One step of each case as a Chrome trace, which Perfetto opens."""

from dataclasses import dataclass
from typing import Any

from gradwire.analysis.standings import name_of
from gradwire.results.schema import Measurement
from gradwire.units import format_size


@dataclass(frozen=True)
class Track:
    measurement: Measurement
    bucket_bytes: list[int]
    # By rank and call: its start and end, in seconds.
    spans: list[list[tuple[float, float]]]


def chrome_trace(tracks: list[Track]) -> dict[str, Any]:
    """A case is a process, and its ranks are that process's threads."""
    events: list[dict[str, Any]] = []
    for case, track in enumerate(tracks, start=1):
        title = f"{name_of(track.measurement)}, {format_size(track.measurement.bytes)}"
        events.append({"ph": "M", "name": "process_name", "pid": case, "args": {"name": title}})
        for rank, spans in enumerate(track.spans):
            # Viewers take thread numbers to be unique over all processes.
            lane = {"pid": case, "tid": case * len(track.spans) + rank + len(tracks)}
            events.append(
                {"ph": "M", "name": "thread_name", **lane, "args": {"name": f"rank {rank}"}}
            )
            for call, (start, end) in enumerate(spans):
                bucket = call % len(track.bucket_bytes)
                timing = {"ts": start * 1e6, "dur": (end - start) * 1e6}
                detail = {"name": f"bucket {bucket}", "args": {"bytes": track.bucket_bytes[bucket]}}
                events.append({"ph": "X", **lane, **timing, **detail})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
