"""The median of a case, and how far to trust it."""

import math
from functools import cache

import numpy as np

from gradwire.results.schema import Interval, Samples

_RESAMPLES = 500


@cache
def student(tail: float, freedom: float) -> float:
    """The point of Student's t with `tail` above it. SciPy is too large a dependency for this.

    With t = sqrt(freedom) tan(angle), the angle's density is cos^(freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 20_001)
    density = np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)
    above = np.concatenate([[0], np.cumsum(density[::-1])]) / density.sum() / 2
    return math.sqrt(freedom) * math.tan(np.interp(tail, above, edges[::-1]))


def round_medians(samples: Samples) -> list[float]:
    return [float(np.median(turn)) for rounds in samples for turn in rounds if turn]


def launch_medians(samples: Samples) -> list[float]:
    return [float(np.median(np.concatenate(rounds))) for rounds in samples if any(rounds)]


def summarise(samples: Samples) -> Interval | None:
    """The median of all samples, with a 95% interval from resampling launches, or else rounds.

    Calls that follow each other share their luck, so they are never resampled singly. The
    percentiles of a few units' resamples cannot reach past the units themselves and cover far
    less than 95%, so the resamples give only the spread, and Student's t gives the width.
    """
    launches = [rounds for rounds in samples if rounds]
    if not launches:
        return None
    units = [np.concatenate(each) for each in launches] if len(launches) > 1 else launches[0]
    median = float(np.median(np.concatenate(units)))
    count = len(units)
    if count < 2:
        return Interval(median)
    # In logarithms, since noise is proportional and a time cannot be negative.
    logs = np.log([np.median(unit) for unit in units])
    draws = np.random.default_rng(0).choice(logs, (_RESAMPLES, count))
    spread = float(np.median(draws, axis=1).std())
    factor = math.exp(min(student(0.025, count - 1) * spread, 20))
    return Interval(median, median / factor, median * factor)


def usable(interval: Interval) -> bool:
    """Two noisy rounds can give an interval that spans orders of magnitude, and says nothing."""
    return is_tight(interval, 9)


def is_tight(interval: Interval | None, tolerance: float) -> bool:
    if interval is None or interval.high is None:
        return False
    return interval.high <= interval.median * (1 + tolerance)


def scaled(interval: Interval, factor: float) -> Interval:
    ends = [end and end * factor for end in (interval.low, interval.high)]
    return Interval(interval.median * factor, *ends)


def clearly_faster(a: Interval, b: Interval) -> bool:
    return a.high is not None and b.low is not None and a.high < b.low
