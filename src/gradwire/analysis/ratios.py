"""How many times as long one case takes as another, and how sure that is."""

import math
from typing import NamedTuple

import numpy as np

from gradwire.analysis.statistics import launch_medians, round_medians, student
from gradwire.results.schema import Measurement


class Ratio(NamedTuple):
    """The ratio of the medians. The interval's ends are None where too little was measured."""

    value: float
    low: float | None = None
    high: float | None = None


def _around(value: float, centre: float, reach: float) -> Ratio:
    """The test is on mean logarithms, so its interval is stretched to hold the medians' ratio."""
    reach = min(reach, 20)
    return Ratio(value, min(value, math.exp(centre - reach)), max(value, math.exp(centre + reach)))


def _of_medians(row: Measurement, base: Measurement) -> float:
    assert row.seconds
    assert base.seconds
    return row.seconds.median / base.seconds.median


def across_runs(row: Measurement, base: Measurement, tail: float = 0.025) -> Ratio:
    """Welch's interval over launches, or over rounds for a side with one launch."""
    value, sides = _of_medians(row, base), []
    for each in (row, base):
        launches = launch_medians(each.samples)
        sides.append(np.log(launches if len(launches) > 1 else round_medians(each.samples)))
    if min(map(len, sides)) < 2:
        return Ratio(value)
    variances = [side.var(ddof=1) / len(side) + 1e-24 for side in sides]
    freedom = sum(variances) ** 2 / sum(
        variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True)
    )
    reach = student(tail, round(freedom, 1)) * math.sqrt(sum(variances))
    return _around(value, sides[0].mean() - sides[1].mean(), reach)


def within_run(row: Measurement, base: Measurement, tail: float = 0.025) -> Ratio:
    """Launch against launch, or else round against round, so that what slowed both cancels."""
    value = _of_medians(row, base)
    # Two launches would leave one degree of freedom, with which not even 3x is a clear lead.
    units = launch_medians if len(launch_medians(row.samples)) > 2 else round_medians
    ours, theirs = units(row.samples), units(base.samples)
    if len(ours) != len(theirs) or len(ours) < 2:
        return across_runs(row, base, tail)
    logs = np.log(ours) - np.log(theirs)
    reach = student(tail, len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
    return _around(value, logs.mean(), reach)
