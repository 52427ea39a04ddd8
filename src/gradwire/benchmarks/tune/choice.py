"""What a tuning run recommends, from its rows alone."""

from dataclasses import dataclass

from gradwire.results.comparison import alpha_for_best_of, compare
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import CONFIRMATION
from gradwire.results.settings import settings_of
from gradwire.training.strategies.registry import strategy_of

# A smaller gain is not worth a change, and would not last until the next launch.
WORTHWHILE = 1.03


def beats(challenger: Measurement, holder: Measurement, challengers: int = 1) -> bool:
    """Return whether a change is worth making. All `challengers` together share one risk."""
    gain, _, _, verdict = compare(holder, challenger, alpha=alpha_for_best_of(challengers))
    return gain >= WORTHWHILE and verdict == "slower"


@dataclass(frozen=True)
class Choice:
    default: Measurement
    best: Measurement
    # All that were confirmed, these two among them.
    rows: list[Measurement]

    @classmethod
    def among(cls, rows: list[Measurement]) -> "Choice | None":
        """The rows go from the default to the most changed. Each change has to earn its place."""
        if not rows:
            return None
        best = rows[0]
        for row in rows[1:]:
            if beats(row, best, len(rows) - 1):
                best = row
        return cls(rows[0], best, rows)


def choices(result: Result) -> tuple[Choice | None, Choice | None]:
    """For those who stay on DDP, and among plans. None where the default was not confirmed."""
    rows = result.measurements if result.complete else []
    confirmed = [row for row in rows if settings_of(row).stage == CONFIRMATION]
    sides = []
    for stock in (True, False):
        side = [row for row in confirmed if (strategy_of(row).kind == "torch") == stock]
        timed = [row for row in side if row.status == "ok" and row.seconds]
        sides.append(Choice.among(timed) if timed and timed[0] is side[0] else None)
    return sides[0], sides[1]
