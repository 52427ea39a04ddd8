"""How many times as long one case takes as another, and whether that is more than noise.

A launch can be lucky for one case and not for another, and all its rounds share that luck. So the
evidence is the launches. A single launch cannot show how much launches differ, so there a lead
must also exceed what `LAUNCH_NOISE` could explain.
"""

import math
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.results.schema import Measurement
from gradwire.results.statistics import clearly_faster, launch_medians, round_medians, student
from gradwire.results.throughput import batches_vary, is_compared_by_mean, step_batches

# The standard deviation of a case's time between launches, assumed where there was only one.
LAUNCH_NOISE = 0.05
# The chance of calling a case faster when it is not, over all the comparisons behind one claim.
RISK = 0.05
# With fewer units than this, Welch's estimate of the degrees of freedom is too generous.
_FEWEST_FOR_WELCH = 5
# Student's t is as good as normal from here on.
_MOST_FREEDOM = 1000

Logs = NDArray[np.float64]


class Ratio(NamedTuple):
    """A ratio of two times. The interval's ends are None where too little was measured."""

    value: float
    low: float | None = None
    high: float | None = None


class _Times(NamedTuple):
    """One case's time, and its logarithm as each launch and each round saw it."""

    value: float
    launches: Logs
    rounds: Logs


class _Noise(NamedTuple):
    """One source of error in the logarithm of a ratio."""

    variance: float
    freedom: float


def _medians(row: Measurement) -> _Times:
    assert row.seconds
    launches, rounds = launch_medians(row.samples), round_medians(row.samples)
    return _Times(row.seconds.median, np.log(launches), np.log(rounds))


def _means(row: Measurement, per_sample: bool) -> _Times:
    """Return the total time over the total work, which is counted in steps or in samples."""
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
    """Return whether the batches vary, so that the two rows' steps may have done unequal work."""
    recorded = bool(step_batches(row) and step_batches(base))
    return recorded and (batches_vary(row) or batches_vary(base))


def _times(row: Measurement, base: Measurement) -> tuple[_Times, _Times]:
    if all(is_compared_by_mean(each) and _has_samples(each) for each in (row, base)):
        per_sample = is_compared_per_sample(row, base)
        return _means(row, per_sample), _means(base, per_sample)
    return _medians(row), _medians(base)


def _noise_of_mean(logs: Logs) -> _Noise:
    return _Noise(float(logs.var(ddof=1)) / len(logs) + 1e-24, len(logs) - 1)


def _ratio(value: float, centre: float, noises: list[_Noise], tail: float) -> Ratio:
    """Return Welch's interval around the logarithm `centre`, stretched to hold `value`."""
    variance = sum(noise.variance for noise in noises)
    freedom = variance**2 / sum(noise.variance**2 / noise.freedom for noise in noises)
    fewest = min(noise.freedom for noise in noises)
    if fewest + 1 < _FEWEST_FOR_WELCH and all(noise.freedom < math.inf for noise in noises):
        freedom = fewest
    # Rounded to two figures, so that the points of Student's t are mostly found in their cache.
    freedom = float(f"{min(freedom, _MOST_FREEDOM):.2g}")
    reach = min(student(tail, freedom) * math.sqrt(variance), 20)
    return Ratio(value, min(value, math.exp(centre - reach)), max(value, math.exp(centre + reach)))


def _unmeasured(cases: int) -> list[_Noise]:
    """Return the noise between launches of that many cases, each of which had only one."""
    return [_Noise(LAUNCH_NOISE**2, math.inf)] * cases


def across_runs(row: Measurement, base: Measurement, tail: float = RISK / 2) -> Ratio:
    """Return `row`'s time over `base`'s, for rows that were measured at different times."""
    ours, theirs = sides = _times(row, base)
    value = ours.value / theirs.value
    units = [side.launches if len(side.launches) > 1 else side.rounds for side in sides]
    if min(map(len, units)) < 2:
        return Ratio(value)
    noises = [*map(_noise_of_mean, units)]
    noises += _unmeasured(sum(len(side.launches) == 1 for side in sides))
    return _ratio(value, units[0].mean() - units[1].mean(), noises, tail)


def least_ratio(row: Measurement, base: Measurement) -> float:
    """Return the time of `row`'s fastest launch over that of `base`'s slowest."""
    ours, theirs = _times(row, base)
    return math.exp(ours.launches.min() - theirs.launches.max())


def within_run(row: Measurement, base: Measurement, tail: float = RISK / 2) -> Ratio:
    """Return `row`'s time over `base`'s, for rows of one run.

    Launch is set against launch, or in a single launch round against round, so that whatever
    slowed both cases cancels.
    """
    ours, theirs = sides = _times(row, base)
    one_launch = len(ours.launches) == len(theirs.launches) == 1
    first, second = (side.rounds if one_launch else side.launches for side in sides)
    if len(first) != len(second) or len(first) < 2:
        return across_runs(row, base, tail)
    logs = first - second
    noises = [_noise_of_mean(logs), *_unmeasured(2 if one_launch else 0)]
    return _ratio(ours.value / theirs.value, logs.mean(), noises, tail)


def is_faster(row: Measurement, other: Measurement, comparisons: int = 2) -> bool:
    """Return whether `row` is faster than `other`, of the same run, beyond the noise.

    The risk is divided among `comparisons`: all that could have led to a claim like this one.
    Where either of two rows might have been called the faster, that is two.
    """
    assert row.seconds
    assert other.seconds
    if not (_has_samples(row) and _has_samples(other)):
        return clearly_faster(row.seconds, other.seconds)
    return (within_run(other, row, RISK / comparisons).low or 0) > 1


def needs_more_launches(row: Measurement, other: Measurement) -> bool:
    """Return whether `row` led in the rounds of too few launches for that to count as faster."""
    ours, theirs = _times(row, other)
    if len(ours.launches) > 2 or len(ours.rounds) != len(theirs.rounds) or len(ours.rounds) < 2:
        return False
    logs = theirs.rounds - ours.rounds
    in_rounds = _ratio(theirs.value / ours.value, logs.mean(), [_noise_of_mean(logs)], RISK / 2)
    return (in_rounds.low or 0) > 1 and not is_faster(row, other)
