import numpy as np
import pytest

from gradwire.analysis.statistics import summarise
from gradwire.results.schema import Interval


def test_the_median_is_that_of_all_samples():
    assert summarise([[[1.0, 2.0, 9.0], [3.0, 4.0]]]).median == 3


def test_one_round_gives_no_interval():
    assert summarise([[[1.0, 2.0, 3.0]], []]) == Interval(2.0)
    assert summarise([[]]) is None


def _coverage(launches, rounds, between_launches):
    """Each round's calls share their luck, as real ones do. The true median is 1."""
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
    assert 0.92 <= _coverage(1, rounds, 0) <= 0.995


@pytest.mark.parametrize("launches", [2, 3, 5, 10])
def test_the_interval_covers_the_truth_over_launches(launches):
    assert 0.92 <= _coverage(launches, 8, 0.3) < 1
