"""Works out what fetching the weights adds to a matmul, and at which batch size that is hidden."""

import math
from dataclasses import dataclass
from itertools import pairwise

from gradwire.benchmarks.tables import rankings_by
from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of

NEGLIGIBLE = 0.1
# If the local time grows by less between two batch sizes, the call itself is most of that time.
_GROWTH = 0.25


def _clearly_slower(entry: Entry, other: Entry, by: float = 0) -> bool:
    return compare(entry.measurement, other.measurement, threshold=by).verdict == "slower"


@dataclass(frozen=True)
class Overhead:
    """Compares a matmul that fetches its weights with the same matmul on local weights."""

    remote: Entry
    local: Entry

    @property
    def batch(self) -> int:
        return settings_of(self.remote.measurement).batch_size

    @property
    def seconds(self) -> float:
        return self.remote.seconds.median - self.local.seconds.median

    @property
    def ratio(self) -> float:
        return self.remote.seconds.median / self.local.seconds.median

    @property
    def clear(self) -> bool:
        """Returns whether fetching is slower beyond the noise."""
        return _clearly_slower(self.remote, self.local)

    @property
    def clearly_matters(self) -> bool:
        """Returns whether the overhead is above `NEGLIGIBLE` beyond the noise."""
        return _clearly_slower(self.remote, self.local, by=NEGLIGIBLE)


def _shape(row: Measurement) -> tuple[int, int, int]:
    settings = settings_of(row)
    return settings.num_features, settings.num_hidden, settings.batch_size


def by_shape(measurements: list[Measurement]) -> dict[tuple[int, int], dict[int, Ranking]]:
    """Returns the rankings by the weights' features and hidden units, then by ascending batch."""
    found: dict[tuple[int, int], dict[int, Ranking]] = {}
    for (features, hidden, batch), ranking in sorted(rankings_by(measurements, _shape).items()):
        found.setdefault((features, hidden), {})[batch] = ranking
    return found


def overheads(batches: dict[int, Ranking]) -> dict[str, list[Overhead]]:
    """Returns each backend's overhead at each batch size."""
    found: dict[str, list[Overhead]] = {}
    for ranking in batches.values():
        for entry in ranking.competitors:
            if local := ranking.local_for(entry):
                found.setdefault(entry.name, []).append(Overhead(entry, local))
    return found


def measured_break_even(series: list[Overhead]) -> int | None:
    """Returns the smallest batch whose overhead is negligible, if no larger one's clearly isn't."""
    found = None
    for each in reversed(series):
        if each.clearly_matters:
            break
        found = each.batch if each.ratio < 1 + NEGLIGIBLE else found
    return found


def estimated_break_even(series: list[Overhead]) -> int | None:
    """Returns the batch size at which the overhead becomes negligible, by linear interpolation.

    The fetch does not depend on the batch size, so its time is taken from the smallest batch, where
    the matmul adds the least noise. Returns None if the measured batches do not show how the local
    time grows, or if the answer would contradict them.
    """
    first = series[0]
    needed = first.seconds / NEGLIGIBLE
    if not first.clear or needed <= first.local.seconds.median or len(series) < 2:
        return None
    spans = [*pairwise(series)]
    low, high = next((span for span in spans if span[1].local.seconds.median >= needed), spans[-1])
    if not _clearly_slower(high.local, low.local, by=_GROWTH):
        return None
    before, after = low.local.seconds.median, high.local.seconds.median
    batch = math.ceil(low.batch + (high.batch - low.batch) * (needed - before) / (after - before))
    return None if any(each.clearly_matters for each in series if each.batch >= batch) else batch
