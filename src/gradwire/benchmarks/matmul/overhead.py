"""What fetching the weights adds to a multiplication, and from which batch it stops mattering."""

import math
from dataclasses import dataclass
from itertools import pairwise

from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of

NEGLIGIBLE = 0.1
# Between two batches whose local times differ by less, the call itself is most of the time.
_GROWTH = 0.25


@dataclass(frozen=True)
class Overhead:
    batch: int
    remote: Entry
    local: Entry

    @property
    def seconds(self) -> float:
        return self.remote.seconds.median - self.local.seconds.median

    @property
    def ratio(self) -> float:
        return self.remote.seconds.median / self.local.seconds.median

    @property
    def clear(self) -> bool:
        """Whether remote is slower beyond the noise."""
        return compare(self.remote.measurement, self.local.measurement).verdict == "slower"

    @property
    def clearly_matters(self) -> bool:
        return (
            compare(self.remote.measurement, self.local.measurement, threshold=NEGLIGIBLE).verdict
            == "slower"
        )


def by_shape(measurements: list[Measurement]) -> dict[tuple[int, int], dict[int, Ranking]]:
    """By the weights' features and hidden units, and then by ascending batch."""
    rows: dict[tuple[int, int, int], list[Measurement]] = {}
    for row in measurements:
        key = (
            settings_of(row).num_features,
            settings_of(row).num_hidden,
            settings_of(row).batch_size,
        )
        rows.setdefault(key, []).append(row)
    found: dict[tuple[int, int], dict[int, Ranking]] = {}
    for (features, hidden, batch), group in sorted(rows.items()):
        for ranking in rankings(group):
            found.setdefault((features, hidden), {})[batch] = ranking
    return found


def overheads(batches: dict[int, Ranking]) -> dict[str, list[Overhead]]:
    found: dict[str, list[Overhead]] = {}
    for batch, ranking in batches.items():
        for entry in ranking.rivals:
            if local := ranking.local_for(entry):
                found.setdefault(entry.name, []).append(Overhead(batch, entry, local))
    return found


def measured_break_even(series: list[Overhead]) -> int | None:
    """The smallest batch whose overhead is negligible, with no larger one clearly otherwise."""
    found = None
    for each in reversed(series):
        if each.clearly_matters:
            break
        found = each.batch if each.ratio < 1 + NEGLIGIBLE else found
    return found


def estimated_break_even(series: list[Overhead]) -> int | None:
    """The batch whose local time dwarfs the fetch, on straight lines between the batches measured.

    The fetch does not depend on the batch, and is taken from the smallest, where the noise of
    the multiplication is least. None if the batches do not show how the local time grows, or if
    the answer would contradict them.
    """
    first = series[0]
    needed = first.seconds / NEGLIGIBLE
    if not first.clear or needed <= first.local.seconds.median or len(series) < 2:
        return None
    spans = [*pairwise(series)]
    low, high = next((span for span in spans if span[1].local.seconds.median >= needed), spans[-1])
    if (
        compare(high.local.measurement, low.local.measurement, threshold=_GROWTH).verdict
        != "slower"
    ):
        return None
    before, after = low.local.seconds.median, high.local.seconds.median
    batch = math.ceil(low.batch + (high.batch - low.batch) * (needed - before) / (after - before))
    return None if any(each.clearly_matters for each in series if each.batch >= batch) else batch
