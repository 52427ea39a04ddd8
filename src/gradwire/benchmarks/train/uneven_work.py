"""Finds work that varies from step to step, as it does with batches of varying length."""

from collections.abc import Iterator

import numpy as np

from gradwire.results.schema import Finding, Measurement
from gradwire.results.throughput import (
    batches_vary,
    is_compared_by_mean,
    rank_step_times,
    step_batches,
    step_times,
)
from gradwire.units import format_seconds

_FEWEST_STEPS = 5
# The share of a step that waiting has to cost.
_COSTLY = 0.1
# How closely two strategies' step times must follow each other for the data to be the cause.
_CORRELATED = 0.8
# Chance alone often correlates fewer steps than this.
_FEWEST_TO_CORRELATE = 10


def _same_steps_are_slow(row: Measurement, other: Measurement) -> bool:
    """Returns whether both rows were slow on the same batches, which noise would not cause."""
    first, second = step_times(row), step_times(other)
    if len(first) != len(second) or min(len(set(first)), len(set(second))) < _FEWEST_TO_CORRELATE:
        return False
    return bool(np.corrcoef(first, second)[0, 1] >= _CORRELATED)


def uneven_work_findings(row: Measurement, none: Measurement | None) -> Iterator[Finding]:
    """Says what it costs that `row`'s ranks wait for whichever has the most work in a step.

    Ranks that synchronise all take as long as the slowest, so each rank's own work is taken from
    `none`, the same steps without synchronisation, or else from the sizes of its batches.
    """
    sizes = step_batches(row) if batches_vary(row) else []
    if not is_compared_by_mean(row) or not (sizes or (none and _same_steps_are_slow(row, none))):
        return
    steps = rank_step_times(none) if none else sizes
    work = np.array([step for step in steps if len(step) == row.ranks], dtype=float)
    if row.ranks < 2 or len(work) < _FEWEST_STEPS:
        return
    # A rank that is late in every step is another finding, so its usual lag is taken out.
    lag = work - work.mean(axis=1, keepdims=True)
    lag -= np.median(lag, axis=0)
    lost, whole = lag.max(axis=1).mean(), work.max(axis=1).mean()
    if lost <= _COSTLY * whole:
        return
    seen = "The work per step varies"
    if sizes:
        seen += f", with batches of {min(map(min, sizes)):,} to {max(map(max, sizes)):,} samples"
    late = np.flatnonzero((lag >= lost).any(axis=0))
    who = f"rank {late[0]} is late now and then"
    if len(late) > 1:
        who = "the ranks take turns at being late"
    cost = f"{lost / whole:.0%} of the compute"
    if none:
        cost = f"{format_seconds(lost)} of a {format_seconds(whole)} step"
    yield Finding(
        id="uneven-work",
        seconds=float(lost) if none else None,
        message=f"{seen}, so {who}. Waiting for the slowest costs about {cost}.",
        fix="Give all ranks batches of about the same size and length in each step.",
    )
