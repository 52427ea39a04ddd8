"""Tests how a traced step is broken into its parts."""

import pytest

from gradwire.tracing.breakdown import step_parts
from gradwire.tracing.trace import Collective, Phase, StepTrace


def trace(rank, phases, collectives=()):
    phases = [Phase(*each) for each in phases]
    return StepTrace(source="test", rank=rank, step=0, phases=phases, collectives=[*collectives])


def test_the_rank_that_comes_last_does_not_wait():
    def step(rank, data, entered):
        phases = [("data", 0, data), ("compute", data, 10), ("optimizer", 10, 13)]
        background = Collective("bucket", 2, 9, blocking=False)
        return trace(
            rank, phases, [Collective("", entered, 10), background, Collective("", 12, 13)]
        )

    assert step_parts([[step(0, 1, 5)], [step(1, 4, 8)]]) == [
        pytest.approx({"data": 1, "compute": 4, "transfer": 3, "waiting": 3, "optimizer": 2}),
        pytest.approx({"data": 4, "compute": 4, "transfer": 3, "waiting": 0, "optimizer": 2}),
    ]


def test_every_micro_batch_of_a_step_counts():
    phases = [("data", 0, 1), ("compute", 1, 2), ("data", 2, 4), ("compute", 4, 6)]
    assert step_parts([[trace(0, phases, [Collective("bucket", 5, 6)])]]) == [
        {"data": 3, "compute": 2, "transfer": 1, "waiting": 0, "optimizer": 0}
    ]
