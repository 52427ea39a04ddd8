"""Ranks the backends at each size, and says how close each comes to the hardware limit."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from gradwire.results.comparison import compare
from gradwire.results.schema import LIMIT, LOCAL, PARTS, TF_GRPC, Interval, Measurement
from gradwire.results.settings import settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.units import counted, format_size


@dataclass(frozen=True)
class Entry:
    """Holds a row that has a time, with its name for display."""

    name: str
    seconds: Interval
    measurement: Measurement

    @property
    def rate(self) -> float:
        """Returns the bytes a second."""
        return self.measurement.bytes / self.seconds.median


def _beats(a: Entry, b: Entry) -> bool:
    return compare(a.measurement, b.measurement).verdict == "faster"


@dataclass(frozen=True)
class Ranking:
    """Holds the rows of one size and wire dtype, fastest first, and their hardware limit."""

    bytes: int
    wire: str
    entries: list[Entry]
    limit: Entry | None

    @property
    def competitors(self) -> list[Entry]:
        """Returns the entries that compete, which all move the same ordinary tensors.

        That leaves out rows on the engine's own buffers, and local rows, which move nothing.
        """
        ordinary = [e for e in self.entries if settings_of(e.measurement).buffers != "shared"]
        return [entry for entry in ordinary if entry.measurement.backend != LOCAL]

    def local_for(self, entry: Entry) -> Entry | None:
        """Returns the entry in which the same library does the same work with no transport."""
        wanted = f"{LOCAL} (TensorFlow)" if entry.measurement.backend == TF_GRPC else LOCAL
        return next((each for each in self.entries if each.name == wanted), None)

    @cached_property
    def leaders(self) -> list[Entry]:
        """Returns the fastest competitor, and those that it does not beat beyond the noise."""
        competitors = self.competitors
        return competitors[:1] + [
            other for other in competitors[1:] if not _beats(competitors[0], other)
        ]

    def share_of_limit(self, entry: Entry) -> float | None:
        """Returns the limit's time over the entry's, or None for a local row or with no limit."""
        if self.limit is None or entry.measurement.backend == LOCAL:
            return None
        return self.limit.seconds.median / entry.seconds.median

    def beats_limit(self, entry: Entry) -> bool:
        """Returns whether the entry is clearly faster than the limit, which means a bad figure."""
        return bool(self.limit and entry.measurement.backend != LOCAL and _beats(entry, self.limit))


def name_of(measurement: Measurement) -> str:
    """Returns the row's backend or strategy, with the settings that tell its rows apart."""
    settings = settings_of(measurement)
    details = [settings.library, settings.wire_dtype]
    if settings.algorithm != "native":
        details.insert(1, settings.algorithm)
    if settings.sync_every:
        details.append(f"every {counted(settings.sync_every, 'step')}")
    if settings.overlap_steps:
        details.append(f"{settings.overlap_steps} overlapped")
    if settings.buffers == "shared":
        details.append("own buffers")
    name = settings.strategy or measurement.backend
    if settings.strategy and measurement.backend != LOCAL:
        details.insert(0, measurement.backend)
    if measurement.backend != LIMIT and settings.bucket_bytes is not None:
        details.append(f"buckets of {format_size(settings.bucket_bytes)}")
    detail = ", ".join(filter(None, details))
    return f"{name} ({detail})" if detail else name


def mean_parts(row: Measurement) -> dict[str, float]:
    """Returns the seconds of each part of a training step, as the mean over the ranks."""
    return {part: fmean(each.get(part, 0) for each in row.parts) for part in PARTS}


def rankings(measurements: list[Measurement]) -> list[Ranking]:
    """Returns a ranking for each size and wire dtype that was timed, from the smallest size."""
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
