"""Works out what a tuning run recommends, from its rows alone."""

from dataclasses import dataclass

from gradwire.results.comparison import alpha_for_best_of, compare
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import CONFIRMATION
from gradwire.results.settings import settings_of
from gradwire.training.strategies.registry import strategy_of

# A smaller gain is not worth a change, and would not last until the next launch.
WORTHWHILE = 1.03


def is_worthwhile(challenger: Measurement, leader: Measurement, challengers: int = 1) -> bool:
    """Returns whether a change is worth making. All `challengers` together share one risk."""
    gain, _, _, verdict = compare(leader, challenger, alpha=alpha_for_best_of(challengers))
    return gain >= WORTHWHILE and verdict == "slower"


@dataclass(frozen=True)
class Recommendation:
    """Holds the default and the best of the candidates that were confirmed."""

    default: Measurement
    best: Measurement
    # All that were confirmed, these two among them.
    rows: list[Measurement]

    @classmethod
    def among(cls, rows: list[Measurement]) -> "Recommendation | None":
        """Picks the best of rows that go from the default to the most changed.

        A row replaces the best so far only if it is clearly faster.
        """
        if not rows:
            return None
        best = rows[0]
        for row in rows[1:]:
            if is_worthwhile(row, best, len(rows) - 1):
                best = row
        return cls(rows[0], best, rows)


def recommendations(result: Result) -> tuple[Recommendation | None, Recommendation | None]:
    """Returns the best way to stay on DDP, and the best plan.

    Either is None if its default was not confirmed.
    """
    rows = result.measurements if result.complete else []
    confirmed = [row for row in rows if settings_of(row).stage == CONFIRMATION]
    sides = []
    for is_ddp in (True, False):
        side = [row for row in confirmed if (strategy_of(row).kind == "torch") == is_ddp]
        timed = [row for row in side if row.status == "ok" and row.seconds]
        sides.append(Recommendation.among(timed) if timed and timed[0] is side[0] else None)
    return sides[0], sides[1]
