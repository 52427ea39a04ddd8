"""Who was fastest at each size, and how close each came to the limit."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from gradwire.results.comparison import compare
from gradwire.results.schema import LIMIT, LOCAL, PARTS, TF_GRPC, Interval, Measurement
from gradwire.results.settings import settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.units import format_size


@dataclass(frozen=True)
class Entry:
    name: str
    seconds: Interval
    measurement: Measurement

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return self.measurement.bytes / self.seconds.median

    @property
    def shared(self) -> bool:
        return settings_of(self.measurement).buffers == "shared"


@dataclass(frozen=True)
class Ranking:
    """All that was measured at one size and wire type, fastest first."""

    bytes: int
    wire: str
    entries: list[Entry]
    limit: Entry | None

    @property
    def rivals(self) -> list[Entry]:
        """Those given the same ordinary tensors to move. The engine's own buffers are not."""
        return [e for e in self.entries if not e.shared and e.measurement.backend != LOCAL]

    def local_for(self, entry: Entry) -> Entry | None:
        """The same work with no transport, done by the same library."""
        wanted = f"{LOCAL} (TensorFlow)" if entry.measurement.backend == TF_GRPC else LOCAL
        return next((each for each in self.entries if each.name == wanted), None)

    @cached_property
    def leaders(self) -> list[Entry]:
        """The fastest rival, and those that it does not beat beyond the noise."""
        rivals = self.rivals
        return rivals[:1] + [
            each
            for each in rivals[1:]
            if compare(rivals[0].measurement, each.measurement).verdict != "faster"
        ]

    def share_of_limit(self, entry: Entry) -> float | None:
        """None for work with no transport, which does not face the limit."""
        if self.limit is None or entry.measurement.backend == LOCAL:
            return None
        return self.limit.seconds.median / entry.seconds.median

    def beats_limit(self, entry: Entry) -> bool:
        if self.limit is None or self.share_of_limit(entry) is None:
            return False
        return compare(entry.measurement, self.limit.measurement).verdict == "faster"


def name_of(measurement: Measurement) -> str:
    """The backend, and whatever else tells its rows apart."""
    settings = settings_of(measurement)
    details = [settings.library, settings.wire_dtype]
    if settings.algorithm != "native":
        details.insert(1, settings.algorithm)
    if settings.buffers == "shared":
        details.append("own buffers")
    name = settings.strategy or measurement.backend
    if settings.strategy and measurement.backend != LOCAL:
        details.insert(0, measurement.backend)
    if measurement.backend != LIMIT and settings.bucket_bytes is not None:
        details.append(f"buckets of {format_size(settings.bucket_bytes)}")
    detail = ", ".join(filter(None, details))
    return f"{name} ({detail})" if detail else str(name)


def mean_parts(row: Measurement) -> dict[str, float]:
    """A training step's, over its ranks."""
    return {part: fmean(each.get(part, 0) for each in row.parts) for part in PARTS}


def rankings(measurements: list[Measurement]) -> list[Ranking]:
    by_size: dict[tuple[int, str], list[Entry]] = {}
    for each in measurements:
        if each.status == "ok" and each.seconds:
            key = each.bytes, settings_of(each).wire_dtype or ""
            by_size.setdefault(key, []).append(Entry(name_of(each), each.seconds, each))
    found = []
    for (size, wire), entries in sorted(by_size.items()):
        entries.sort(key=lambda entry: compared_seconds(entry.measurement))
        limit = next((entry for entry in entries if entry.measurement.backend == LIMIT), None)
        found.append(Ranking(size, wire, [entry for entry in entries if entry is not limit], limit))
    return found
