"""Works out a backend's fixed cost, cost per byte and drop in rate from a sweep of sizes."""

from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking

# A rate has dropped once it is below this share of the rate at a smaller size.
_DROPPED = 0.75


def entries_by_backend(rankings: list[Ranking]) -> dict[str, list[Entry]]:
    """Returns each backend's entries by ascending size. The fastest at the largest size leads."""
    found: dict[str, list[Entry]] = {}
    for ranking in reversed(rankings):
        for entry in ranking.entries:
            found.setdefault(entry.name, []).insert(0, entry)
    return found


def fit_costs(entries: list[Entry]) -> tuple[float | None, float | None]:
    """Returns the fixed seconds per call and the seconds per byte, each None if it does not show.

    They come from the line through the smallest size and the largest. A fit through all sizes would
    let those that stay in the cache set the cost per byte, and so depend on where the sweep starts.
    """
    small, large = entries[0], entries[-1]
    if large.seconds.median < 2 * small.seconds.median:
        # The time hardly grows. That shows a fixed cost only if the sizes are far apart.
        flat = large.measurement.bytes >= 8 * small.measurement.bytes
        return small.seconds.median if flat else None, None
    if compare(large.measurement, small.measurement).verdict != "slower":
        return None, None
    extra_bytes = large.measurement.bytes - small.measurement.bytes
    per_byte = (large.seconds.median - small.seconds.median) / extra_bytes
    fixed = small.seconds.median - per_byte * small.measurement.bytes
    # A small remainder of a long time is only noise.
    return fixed if fixed >= small.seconds.median / 2 else None, per_byte


def rate_drop(entries: list[Entry]) -> tuple[Entry, Entry] | None:
    """Returns the entries of the best rate and the largest size, if the second is far slower."""
    peak, last = max(entries, key=lambda entry: entry.rate), entries[-1]
    growth = last.measurement.bytes / peak.measurement.bytes
    slower = compare(last.measurement, peak.measurement, threshold=growth - 1).verdict == "slower"
    return (peak, last) if slower and last.rate < _DROPPED * peak.rate else None
