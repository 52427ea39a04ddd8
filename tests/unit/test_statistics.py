"""Tests the intervals and `compare()` on simulated runs: coverage, false alarms and power."""

import numpy as np
import pytest
from made_up import findings, made
from simulated import MIXES, Noise, margin, runs

from gradwire.benchmarks.tune.recommendation import Recommendation
from gradwire.benchmarks.tune.search import affordable_launches
from gradwire.render.verdict import verdict
from gradwire.results.comparison import compare
from gradwire.results.ranking import rankings
from gradwire.results.schema import Interval
from gradwire.results.statistics import summarise


def test_the_median_is_that_of_all_samples():
    assert summarise([[[1.0, 2.0, 9.0], [3.0, 4.0]]]).median == 3


def test_one_round_gives_no_interval():
    assert summarise([[[1.0, 2.0, 3.0]], []]) == Interval(2.0)
    assert summarise([[]]) is None


def _coverage(launches, rounds, between_launches):
    """Returns how often the interval holds the true median, which is 1.

    The calls of a round share some of their noise, as real ones do.
    """
    rng, hits = np.random.default_rng(1), 0
    for _ in range(400):
        noise = rng.normal(0, between_launches, (launches, 1, 1))
        noise = noise + rng.normal(0, 0.1, (launches, rounds, 1))
        noise = noise + rng.normal(0, 0.02, (launches, rounds, 10))
        interval = summarise(np.exp(noise).tolist())
        hits += interval.low <= 1 <= interval.high
    return hits / 400


@pytest.mark.parametrize("rounds", [3, 8, 30])
def test_the_interval_covers_the_truth_over_rounds(rounds):
    assert 0.94 <= _coverage(1, rounds, 0) <= 0.995


@pytest.mark.parametrize("launches", [2, 3, 5, 10])
def test_the_interval_covers_the_truth_over_launches(launches):
    assert 0.94 <= _coverage(launches, 8, 0.3) < 1


RUNS = 300
LAUNCHES = [1, 2, 3, 5]


def _rate_is_at_most(hits, rate):
    """Returns whether the share of true `hits` is at most `rate`, allowing for sampling error."""
    hits = [*hits]
    return sum(hits) / len(hits) <= rate + margin(rate, len(hits))


@pytest.mark.slow
@pytest.mark.parametrize("units", [2, 3, 4, 6, 8, 9, 12, 30])
def test_the_interval_covers_at_least_95_percent(units):
    """Uses enough runs to tell 95% from 93%. The units are launches, and then one's rounds."""
    times = np.exp(np.random.default_rng(units).normal(0, 0.05, (4000, units, 1, 1)))
    for shaped in (times[:2000], times[2000:].transpose(0, 2, 1, 3)):
        intervals = [summarise(each) for each in shaped.tolist()]
        assert _rate_is_at_most((not each.low <= 1 <= each.high for each in intervals), 0.05)


def test_one_slow_round_does_not_widen_the_interval_to_itself():
    for rounds in (8, 9, 20):
        times = [[1 + index / 1000] for index in range(rounds - 1)] + [[3.0]]
        assert summarise([times]).high < 1.3


@pytest.mark.slow
@pytest.mark.parametrize("launches", LAUNCHES)
@pytest.mark.parametrize("mix", MIXES)
def test_equal_cases_are_seldom_called_different(mix, launches):
    noise = MIXES[mix]
    found = [*runs(RUNS, [1, 1, 1, 1], launches, noise)]
    pairs = [rows[at : at + 2] for rows in found for at in (0, 2)]
    ratios = [compare(*pair) for pair in pairs]
    assert _rate_is_at_most((not each.low <= 1 <= each.high for each in ratios), 0.05)
    assert _rate_is_at_most((len(rankings(pair)[0].leaders) == 1 for pair in pairs), 0.05)
    assert _rate_is_at_most(
        (Recommendation.among(rows).best is not rows[0] for rows in found), 0.05
    )
    # One launch's interval is about that launch, so it leaves out the noise between launches.
    if launches > 1 or not (noise.launch or noise.shared_launch):
        intervals = [rows[0].seconds for rows in found]
        assert _rate_is_at_most((not each.low <= 1 <= each.high for each in intervals), 0.05)


@pytest.mark.parametrize("launches", [2, 3, 5])
def test_several_launches_need_no_assumption_about_their_noise(launches):
    found = runs(RUNS, [1, 1], launches, Noise(launch=0.3), rounds=3)
    assert _rate_is_at_most((compare(a, b).verdict != "same" for a, b in found), 0.05)


@pytest.mark.parametrize("launches", LAUNCHES)
def test_equal_runs_are_seldom_called_different_though_one_is_noisier(launches):
    quiet = runs(RUNS, [1], launches, Noise(launch=0.005), rounds=4, seed=1)
    noisy = runs(RUNS, [1], launches, Noise(launch=0.05), rounds=4, seed=2)
    ratios = [compare(a, b, paired=False) for (a,), (b,) in zip(quiet, noisy, strict=True)]
    assert _rate_is_at_most((not each.low <= 1 <= each.high for each in ratios), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launches", "gain", "mix"),
    [
        *((1, 1.4, mix) for mix in MIXES),
        *((3, 1.5, mix) for mix in MIXES),
        *((5, 1.25, mix) for mix in MIXES),
        (1, 1.2, "shared drift"),
        (2, 2, "rounds only"),
        (3, 1.1, "shared drift"),
        (5, 1.05, "shared drift"),
    ],
)
def test_a_true_gain_is_found(launches, gain, mix):
    found = [*runs(60, [gain, gain, gain, 1], launches, MIXES[mix])]
    assert sum(Recommendation.among(rows).best is rows[-1] for rows in found) >= 48
    assert sum(len(rankings(rows[2:])[0].leaders) == 1 for rows in found) >= 48


def test_equal_strategies_are_seldom_advised():
    advised = []
    for rows in runs(RUNS, [1] * 5, 2, MIXES["launches"], rounds=4):
        for row, strategy in zip(rows[1:], ("ps", "allreduce", "simple", "ps"), strict=True):
            row.backend, row.settings = "gradwire", {"strategy": strategy}
        advised.append(any("as fast as" in each for each in findings(made(*rows))))
    assert _rate_is_at_most(advised, 0.05)


def test_a_lead_that_one_launch_cannot_confirm_is_pointed_out():
    def verdict_with(launches):
        ((slow, fast),) = runs(1, [1.08, 1], launches, MIXES["rounds only"])
        fast.backend = "gradwire"
        return verdict(rankings([slow, fast]))

    assert verdict_with(1).startswith("No clear difference")
    assert verdict_with(1).endswith("--launches 5.")
    assert verdict_with(5).startswith("ddp (gradwire) won")
    assert "--launches" not in verdict_with(5)


@pytest.mark.parametrize(("seconds_each", "launches"), [(5, 5), (14, 4), (20, 3), (25, 1), (99, 1)])
def test_tune_confirms_on_the_launches_that_fit_and_never_on_two(seconds_each, launches):
    assert affordable_launches(60, seconds_each) == launches
