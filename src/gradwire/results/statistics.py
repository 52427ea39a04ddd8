"""Computes the median of a case's samples, and its 95% confidence interval."""

import math
from functools import cache
from itertools import accumulate, chain
from statistics import median as _median

import numpy as np
from numpy.typing import NDArray

from gradwire.results.schema import Interval, Samples

_TAIL = 0.025
_RESAMPLES = 4000
# With fewer values, order statistics give no interval, or one that ends at the slowest outlier.
_FEWEST_FOR_ORDER = 9


def t_quantile(tail: float, freedom: float) -> float:
    """Returns the point of Student's t distribution that has the probability `tail` above it."""
    # SciPy is slow to load, and many commands never need it.
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


def round_medians(samples: Samples) -> list[float]:
    """Returns the median of each round, over all launches."""
    return [_median(turn) for rounds in samples for turn in rounds if turn]


def launch_medians(samples: Samples) -> list[float]:
    """Returns the median of each launch."""
    return [_median(chain(*rounds)) for rounds in samples if any(rounds)]


def _interval_from_order(values: list[float]) -> tuple[float, float]:
    """Returns the two values that hold the true median between them at least 95% of the time.

    Each value falls below the true median like a tossed coin, whatever the distribution.
    """
    count, ordered = len(values), sorted(values)
    chances = accumulate(math.comb(count, below) / 2**count for below in range(count))
    left_out = sum(chance <= _TAIL for chance in chances) - 1
    return ordered[left_out], ordered[-1 - left_out]


def _interval_from_resampling(values: list[float], median: float) -> tuple[float, float]:
    """Returns an interval for the median of a few values.

    The percentiles of their resamples cannot reach past the values themselves and cover far less
    than 95%, so the resamples give only the spread, and Student's t gives the width.
    """
    count = len(values)
    # In logarithms, since noise is proportional and a time cannot be negative.
    ordered = np.sort(np.log(values))
    spread = float(ordered[_middles_of_resamples(count)].mean(axis=1).std())
    # Resamples spread less than fresh values would. Bessel's correction makes up for that.
    spread *= math.sqrt(count / (count - 1))
    factor = math.exp(min(t_quantile(_TAIL, count - 1) * spread, 20))
    return median / factor, median * factor


@cache
def _middles_of_resamples(count: int) -> NDArray[np.int64]:
    """Returns the indices of the two middle values of each resample of `count` sorted values."""
    draws = np.sort(np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)))
    return draws[:, [(count - 1) // 2, count // 2]]


def summarise(samples: Samples) -> Interval | None:
    """Returns the median of all samples with its 95% interval, or None if there are no samples.

    The interval comes from the medians of the launches, or of the rounds if there is only one
    launch. Consecutive calls are not independent, so they never count singly.
    """
    launches = [rounds for rounds in samples if rounds]
    if not launches:
        return None
    median = _median(seconds for rounds in launches for turn in rounds for seconds in turn)
    units = launch_medians(launches) if len(launches) > 1 else round_medians(launches)
    if len(units) < 2:
        return Interval(median)
    if len(units) < _FEWEST_FOR_ORDER:
        return Interval(median, *_interval_from_resampling(units, median))
    low, high = _interval_from_order(units)
    return Interval(median, min(low, median), max(high, median))


def is_informative(interval: Interval) -> bool:
    """Returns whether the interval is known, and within a factor of 10 of its median.

    Two noisy rounds can give an interval that spans orders of magnitude, which says nothing.
    """
    return is_within(interval, 9)


def is_within(interval: Interval | None, tolerance: float) -> bool:
    """Returns whether both ends of the interval are within `tolerance` of the median."""
    if interval is None or interval.low is None or interval.high is None:
        return False
    return max(interval.high / interval.median, interval.median / interval.low) <= 1 + tolerance
