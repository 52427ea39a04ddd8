"""What a tuning run recommends, from its rows alone."""

from dataclasses import dataclass

from gradwire.results.comparison import is_faster, within_run
from gradwire.results.schema import Measurement, Result
from gradwire.training.strategies.registry import STOCK

CONFIRMATION = "confirmation"
# A smaller gain is not worth a change, and would not last until the next launch.
WORTHWHILE = 1.03


def is_search_trial(row: Measurement) -> bool:
    """Whether it is of a tuning's search, whose rows depend on who won the heat before."""
    return bool(row.settings.get("stage", CONFIRMATION) != CONFIRMATION)


def beats(challenger: Measurement, holder: Measurement, challengers: int = 1) -> bool:
    """Return whether a change is worth making. All `challengers` together share one risk."""
    gain = within_run(holder, challenger).value
    return gain >= WORTHWHILE and is_faster(challenger, holder, challengers)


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
    confirmed = [row for row in rows if row.settings.get("stage") == CONFIRMATION]
    sides = []
    for stock in (True, False):
        side = [row for row in confirmed if (row.settings["strategy"] in STOCK) == stock]
        timed = [row for row in side if row.status == "ok" and row.seconds]
        sides.append(Choice.among(timed) if timed and timed[0] is side[0] else None)
    return sides[0], sides[1]
