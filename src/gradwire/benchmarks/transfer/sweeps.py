"""What a sweep of sizes says about one backend."""

from dataclasses import dataclass

from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking

# A rate has fallen once it is below this share of an earlier one.
_FALLEN = 0.75


def series(rankings: list[Ranking]) -> dict[str, list[Entry]]:
    """Each row's entries by ascending size, the fastest at the largest size first."""
    found: dict[str, list[Entry]] = {}
    for ranking in reversed(rankings):
        for entry in ranking.entries:
            found.setdefault(entry.name, []).insert(0, entry)
    return found


@dataclass(frozen=True)
class Costs:
    """Seconds, and seconds per byte. Each is None where the sweep does not reach it."""

    fixed: float | None
    per_byte: float | None


def costs(entries: list[Entry]) -> Costs:
    """The line through the smallest size and the largest.

    A fit through all would let the sizes that stay in the cache set the cost per byte, and so
    depend on where the sweep starts.
    """
    small, large = entries[0], entries[-1]
    if large.seconds.median < 2 * small.seconds.median:
        # The bytes hardly show. Near the largest size that proves nothing.
        flat = large.measurement.bytes >= 8 * small.measurement.bytes
        return Costs(small.seconds.median if flat else None, None)
    if compare(large.measurement, small.measurement).verdict != "slower":
        return Costs(None, None)
    per_byte = (large.seconds.median - small.seconds.median) / (
        large.measurement.bytes - small.measurement.bytes
    )
    fixed = small.seconds.median - per_byte * small.measurement.bytes
    # A small remainder of a long time is only noise.
    return Costs(fixed if fixed >= small.seconds.median / 2 else None, per_byte)


def fall(entries: list[Entry]) -> tuple[Entry, Entry] | None:
    """The best rate and that of the largest size, if the second is clearly far below the first."""
    peak, last = max(entries, key=lambda entry: entry.rate), entries[-1]
    growth = last.measurement.bytes / peak.measurement.bytes
    fell = last.rate < _FALLEN * peak.rate
    slower = compare(last.measurement, peak.measurement, threshold=growth - 1).verdict == "slower"
    return (peak, last) if fell and slower else None
