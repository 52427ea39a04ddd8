"""Computes the mean step and the throughput of a training run, from the steps that were timed."""

from statistics import fmean

from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of

# A mean within this share of the median tells the reader nothing new.
_NOTICEABLE = 0.1


def step_times(row: Measurement) -> list[float]:
    """Returns the seconds of every timed step, in order."""
    return [seconds for launch in row.samples for turn in launch for seconds in turn]


def rank_step_times(row: Measurement) -> list[list[float]]:
    """Returns each rank's seconds in every timed step."""
    return [step for launch in row.rank_samples for turn in launch for step in turn]


def step_batches(row: Measurement) -> list[list[int]]:
    """Returns each rank's batch size in every timed step, or nothing if they were not recorded."""
    shapes = [
        [[len(turn) for turn in launch] for launch in each]
        for each in (row.batch_sizes, row.samples)
    ]
    steps = [step for launch in row.batch_sizes for turn in launch for step in turn]
    return steps if shapes[0] == shapes[1] and all(map(any, steps)) else []


def batches_vary(row: Measurement) -> bool:
    """Returns whether the timed steps had batches of more than one size."""
    return len({size for step in step_batches(row) for size in step}) > 1


def mean_batch(row: Measurement) -> float | None:
    """Returns the mean size of one rank's batch, if the sizes were recorded."""
    steps = step_batches(row)
    return fmean(map(fmean, steps)) if steps else None


def mean_step(row: Measurement) -> float:
    """Returns the mean time of a step, or the median for a row without samples."""
    assert row.seconds
    return fmean(step_times(row) or [row.seconds.median])


def mean_differs(row: Measurement) -> bool:
    """Returns whether the mean step is far enough from the median to be shown beside it."""
    assert row.seconds
    return abs(mean_step(row) / row.seconds.median - 1) > _NOTICEABLE


def is_compared_by_mean(row: Measurement) -> bool:
    """Returns whether the row is of the user's own training step.

    Its long steps, from large batches or garbage collection, are part of the job. Every other case
    repeats the same work, so its long samples are noise, which the median leaves out.
    """
    return settings_of(row).data == "own"


def compared_seconds(row: Measurement) -> float:
    """Returns the time by which the row is ranked against others: its mean or its median."""
    assert row.seconds
    return mean_step(row) if is_compared_by_mean(row) else row.seconds.median


def samples_per_step(row: Measurement, batch: int | None) -> list[int]:
    """Returns the training samples that all ranks together used in each step.

    `batch` is one rank's batch size, for a row that did not record its sizes.
    """
    if steps := step_batches(row):
        return [*map(sum, steps)]
    batch = batch and batch * (settings_of(row).accumulate or 1)
    return [row.ranks * batch] * len(step_times(row)) if batch else []


def throughput(row: Measurement, batch: int | None) -> float | None:
    """Returns the training samples that all ranks together use in a second.

    `batch` is one rank's micro-batch size, for a row that did not record its sizes.
    """
    per_rank = mean_batch(row) or (batch and batch * (settings_of(row).accumulate or 1))
    return row.ranks * per_rank / mean_step(row) if per_rank else None
