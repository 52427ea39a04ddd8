"""Simulates timed runs whose true times are known, from fixed seeds.

Run as a script, it prints the table in docs/method.md of how often `tune` advises a change.
"""

from typing import NamedTuple

import numpy as np

from gradwire.benchmarks.tune.recommendation import Recommendation
from gradwire.results.schema import Measurement
from gradwire.results.statistics import summarise


class Noise(NamedTuple):
    """Holds standard deviations of a time's logarithm. Shared noise affects all cases alike."""

    launch: float = 0
    round: float = 0.02
    shared_launch: float = 0
    shared_round: float = 0


MIXES = {
    "rounds only": Noise(),
    "launches": Noise(launch=0.05),
    "mostly rounds": Noise(launch=0.01, round=0.1),
    "shared drift": Noise(shared_launch=0.15, shared_round=0.1),
    "everything": Noise(0.03, 0.05, 0.1, 0.1),
}


def row_of(samples, backend="gloo", **settings):
    """Returns a row of `train` with these samples."""
    return Measurement(
        benchmark="train",
        backend=backend,
        ranks=2,
        hosts=1,
        bytes=1000,
        settings={"strategy": "ddp", **settings},
        status="ok",
        seconds=summarise(samples),
        samples=samples,
    )


def runs(count, times, launches, noise, rounds=8, seed=0):
    """Yields `count` runs, each with one row for every true time in `times`."""
    rng, cases = np.random.default_rng(seed), len(times)
    for _ in range(count):
        logs = (
            rng.normal(0, noise.shared_launch, (1, launches, 1, 1))
            + rng.normal(0, noise.shared_round, (1, launches, rounds, 1))
            + rng.normal(0, noise.launch, (cases, launches, 1, 1))
            + rng.normal(0, noise.round, (cases, launches, rounds, 1))
            + rng.normal(0, 0.005, (cases, launches, rounds, 2))
        )
        yield [
            row_of((time * np.exp(each)).tolist()) for time, each in zip(times, logs, strict=True)
        ]


def margin(rate, count):
    """Returns three standard errors of a rate that is estimated from `count` runs."""
    return 3 * (rate * (1 - rate) / count) ** 0.5


def advice_rate(gain, launches, noise, count=1000):
    """Returns how often `tune` advises a change, if one of three candidates has that gain."""
    choices = [
        Recommendation.among(rows) for rows in runs(count, [gain, gain, gain, 1], launches, noise)
    ]
    right = [
        each.best is each.rows[-1] if gain > 1 else each.best is not each.default
        for each in choices
    ]
    return sum(right) / count


if __name__ == "__main__":
    for name in ("rounds only", "launches", "everything"):
        cells = [
            ", ".join(f"{advice_rate(gain, launches, MIXES[name]):.0%}" for gain in (1, 1.1, 1.3))
            for launches in (1, 2, 3, 5)
        ]
        print("|", " | ".join([str(MIXES[name]), *cells]), "|", flush=True)
