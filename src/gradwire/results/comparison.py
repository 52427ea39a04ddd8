"""Compares two measurements: the ratio of their times, and whether it is more than noise.

A launch of the ranks can favour one case by chance, and it then does so in all its rounds. So the
independent observations are the launches. A single launch cannot show how much launches differ, so
there a lead must also exceed what `LAUNCH_NOISE` could explain.
"""

import math
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.results.schema import Interval, Measurement
from gradwire.results.statistics import launch_medians, round_medians, t_quantile
from gradwire.results.throughput import batches_vary, is_compared_by_mean, step_batches

# The standard deviation of a case's time between launches, assumed where there was only one.
LAUNCH_NOISE = 0.05
# The chance of calling two equal cases different, over all the comparisons behind one claim.
ALPHA = 0.05
# With fewer units than this, Welch's estimate of the degrees of freedom is too generous.
_FEWEST_FOR_WELCH = 5

Logs = NDArray[np.float64]


class Comparison(NamedTuple):
    """Holds one case's time over another's, its confidence interval, and what that shows.

    The verdict is "same" if the interval shows no difference beyond the threshold, and "unknown"
    if too little was measured for an interval.
    """

    ratio: float
    low: float | None
    high: float | None
    verdict: Literal["faster", "slower", "same", "unknown"]


class _Times(NamedTuple):
    """Holds one case's time, and the logarithm of its time in each launch and in each round."""

    value: float
    launches: Logs
    rounds: Logs


class _Noise(NamedTuple):
    """Holds the variance and degrees of freedom of one source of error in a ratio's logarithm."""

    variance: float
    freedom: float


def _medians(row: Measurement) -> _Times:
    assert row.seconds
    launches, rounds = launch_medians(row.samples), round_medians(row.samples)
    return _Times(row.seconds.median, np.log(launches), np.log(rounds))


def _means(row: Measurement, per_sample: bool) -> _Times:
    """Returns the total time over the total work, which is counted in steps or in samples."""
    batches = iter(step_batches(row))

    def work_of(turn: list[float]) -> float:
        return sum(fmean(next(batches)) for _ in turn) if per_sample else len(turn)

    launches = [
        np.array([(sum(turn), work_of(turn)) for turn in launch if turn])
        for launch in row.samples
        if any(launch)
    ]
    seconds, work = np.concatenate(launches).T
    value = seconds.sum() / work.sum()
    # A long round weighs more in the total than a short one. To first order, each moves the
    # logarithm of the total by this much.
    rounds = math.log(value) + seconds / seconds.mean() - work / work.mean()
    by_launch = [launch[:, 0].sum() / launch[:, 1].sum() for launch in launches]
    return _Times(float(value), np.log(by_launch), rounds)


def _has_samples(row: Measurement) -> bool:
    return any(map(any, row.samples))


def is_compared_per_sample(row: Measurement, base: Measurement) -> bool:
    """Returns whether the batches vary, so that the two rows' steps may have done unequal work."""
    recorded = bool(step_batches(row) and step_batches(base))
    return recorded and (batches_vary(row) or batches_vary(base))


def _times(row: Measurement, base: Measurement) -> tuple[_Times, _Times]:
    """Returns the times of both rows: means for the user's own training step, or else medians."""
    if all(is_compared_by_mean(each) and _has_samples(each) for each in (row, base)):
        per_sample = is_compared_per_sample(row, base)
        return _means(row, per_sample), _means(base, per_sample)
    return _medians(row), _medians(base)


def _noise_of_mean(logs: Logs) -> _Noise:
    """Returns the error of the mean of `logs`. The variance is kept above 0, for dividing by."""
    return _Noise(float(logs.var(ddof=1)) / len(logs) + 1e-24, len(logs) - 1)


def _welch_interval(centre: float, noises: list[_Noise], alpha: float) -> tuple[float, float]:
    """Returns Welch's confidence interval for the ratio whose logarithm is `centre`."""
    variance = sum(noise.variance for noise in noises)
    freedom = variance**2 / sum(noise.variance**2 / noise.freedom for noise in noises)
    fewest = min(noise.freedom for noise in noises)
    if fewest + 1 < _FEWEST_FOR_WELCH and all(noise.freedom < math.inf for noise in noises):
        freedom = fewest
    half_width = min(t_quantile(alpha / 2, freedom) * math.sqrt(variance), 20)
    return math.exp(centre - half_width), math.exp(centre + half_width)


def _interval_from_samples(
    a: _Times, b: _Times, paired: bool, alpha: float
) -> tuple[float, float] | None:
    """Returns the interval for `a` over `b`, from their launches or a single launch's rounds."""
    first, second = (side.launches if len(side.launches) > 1 else side.rounds for side in (a, b))
    if min(len(first), len(second)) < 2:
        return None
    if paired and len(a.launches) == len(b.launches) and len(first) == len(second):
        noises = [_noise_of_mean(first - second)]
    else:
        noises = [_noise_of_mean(first), _noise_of_mean(second)]
    noises += [_Noise(LAUNCH_NOISE**2, math.inf) for side in (a, b) if len(side.launches) == 1]
    return _welch_interval(first.mean() - second.mean(), noises, alpha)


def _interval_from_summaries(a: Interval, b: Interval) -> tuple[float, float] | None:
    """Returns the widest ratios that two stored intervals allow, for rows without samples."""
    return (a.low / b.high, a.high / b.low) if a.low and a.high and b.low and b.high else None


def compare(
    a: Measurement,
    b: Measurement,
    *,
    paired: bool = True,
    threshold: float = 0,
    alpha: float = ALPHA,
) -> Comparison:
    """Returns `a`'s time over `b`'s, and whether `a` is faster or slower beyond the noise.

    Every claim that one case is faster than another comes from here.

    `paired` is for rows of one run. Launch is then set against launch, or in a single launch round
    against round, so that whatever slowed both cancels. One time must exceed the other by more
    than the share `threshold` to count. `alpha` is the chance of calling equal cases different.
    """
    assert a.seconds
    assert b.seconds
    first, second = _times(a, b)
    ratio = first.value / second.value
    if _has_samples(a) and _has_samples(b):
        interval = _interval_from_samples(first, second, paired, alpha)
    else:
        interval = _interval_from_summaries(a.seconds, b.seconds)
    if interval is None:
        return Comparison(ratio, None, None, "unknown")
    # The interval is around a mean of logarithms, which the ratio of medians may lie outside.
    low, high = min(ratio, interval[0]), max(ratio, interval[1])
    if low > 1 + threshold:
        return Comparison(ratio, low, high, "slower")
    return Comparison(ratio, low, high, "faster" if high * (1 + threshold) < 1 else "same")


def alpha_for_best_of(candidates: int) -> float:
    """Returns the `alpha` for asking whether the fastest of several candidates beats a baseline.

    Each had its chance to be lucky, so they divide `ALPHA` among them (Bonferroni's correction).
    Only a verdict of "faster" makes a claim here, and that is half of a comparison's risk.
    """
    return 2 * ALPHA / candidates


def least_ratio(a: Measurement, b: Measurement) -> float:
    """Returns the time of `a`'s fastest launch over that of `b`'s slowest."""
    first, second = _times(a, b)
    return math.exp(first.launches.min() - second.launches.max())


def needs_more_launches(a: Measurement, b: Measurement) -> bool:
    """Returns whether `a` led `b` in the rounds of too few launches for that to count as faster."""
    first, second = _times(a, b)
    if len(first.launches) > 2 or not 2 <= len(first.rounds) == len(second.rounds):
        return False
    logs = first.rounds - second.rounds
    _, high = _welch_interval(logs.mean(), [_noise_of_mean(logs)], ALPHA)
    return max(high, first.value / second.value) < 1 and compare(a, b).verdict != "faster"
