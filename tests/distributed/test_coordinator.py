"""Tests the coordinator and the timing loop on real ranks, with cases of known behaviour."""

import time
from contextlib import nullcontext

import pytest
import torch

from gradwire.errors import RankError, UnavailableError
from gradwire.harness.cases import Case, PoolFactory, Schedule
from gradwire.harness.coordinator import Coordinator
from gradwire.harness.timing import Operation, RankSamples, time_operation
from gradwire.results.schema import Measurement, Result


class Sleeper(Operation):
    """Sleeps for each rank's `seconds`. Its `behaviour` can make it slow, wrong or crash."""

    def __init__(self, rank, seconds, behaviour):
        self.seconds, self.behaviour, self.path = seconds[rank.group.rank], behaviour, str(seconds)

    def prepare(self, sample):
        time.sleep(0.2 if self.behaviour == "slow to prepare" else 0)
        if self.behaviour == "crash" and sample > 12:
            raise ZeroDivisionError

    def calls(self):
        return [(lambda _: time.sleep(self.seconds), torch.empty(0))] * 2

    def validate(self, sample):
        return "2 + 2 is 5" if self.behaviour == "wrong" and self.seconds else None


def sample_sleeper(rank, seconds, behaviour, first, count) -> RankSamples:
    return time_operation(rank, Sleeper(rank, seconds, behaviour), first, count)


def case(factory, *variants, behaviour="", turns=None):
    """Returns a case of sleepers. Each variant is each rank's seconds; `turns` logs each turn."""

    def sampler(seconds):
        def sample(pool, first, count):
            if turns is not None:
                turns.append(behaviour)
            return pool.call(sample_sleeper, seconds, behaviour, first, count)

        return sample

    row = Measurement(
        benchmark="b", backend=behaviour, ranks=2, hosts=1, bytes=1, status="ok", calls_per_sample=2
    )
    return Case(row, factory, [sampler(seconds) for seconds in variants])


@pytest.fixture
def factory(pools):
    return PoolFactory(lambda: nullcontext(pools(2)))


def run(cases, saves=None, budget=0.0, **schedule):
    """Runs the cases, and returns their rows. `saves` gets `complete` as it was at each save."""
    result = Result(complete=False, measurements=[])
    factories = list(dict.fromkeys(each.factory for each in cases))
    schedule = Schedule(budget, time.monotonic(), 3, **schedule)
    saves = [] if saves is None else saves
    Coordinator(
        result,
        factories,
        lambda _: cases,
        schedule,
        lambda: saves.append(result.complete),
        lambda *_: None,
    ).run()
    return result.measurements


def test_a_sample_is_the_slowest_ranks_time_for_one_operation(factory):
    (row,) = run([case(factory, [0, 0.01], behaviour="slow to prepare")])
    assert 0.01 <= row.seconds.median < 0.1
    for samples, by_rank in zip(row.samples[0], row.rank_samples[0], strict=True):
        assert samples == [max(ranks) for ranks in by_rank]
        assert all(ranks[1] >= 0.01 for ranks in by_rank)


def test_an_explicit_count_runs_exactly_in_shuffled_rounds(factory):
    turns, saves = [], []
    cases = [case(factory, [0, 0], behaviour=name, turns=turns) for name in "abcd"]
    for row in run(cases, saves, samples=23, launches=2):
        assert [sum(map(len, rounds)) for rounds in row.samples] == [23, 23]
    rounds = ["".join(turns[at : at + 4]) for at in range(len(turns) - 40, len(turns), 4)]
    assert {"".join(sorted(order)) for order in rounds} == {"abcd"}
    assert len(set(rounds)) > 1
    assert saves == [False] * 20


def test_a_spent_budget_still_gives_the_fewest_rounds(factory):
    (row,) = run([case(factory, [0, 0])])
    assert len(row.samples[0]) == 3


def test_the_fastest_variant_is_the_one_measured(factory):
    (row,) = run([case(factory, [0.05, 0], [0, 0], [0, 0.05])])
    assert row.path == "[0, 0]"


def test_a_wrong_result_fails_its_case_and_gives_no_figure(factory):
    wrong, right = run([case(factory, [0, 0.001], behaviour="wrong"), case(factory, [0, 0])])
    assert (wrong.status, wrong.seconds) == ("failed", None)
    assert wrong.reason == "wrong result on rank 1: 2 + 2 is 5"
    assert right.status == "ok"


def test_a_crash_keeps_the_rounds_so_far(factory):
    cases = [case(factory, [0.03, 0]), case(factory, [0.03, 0], behaviour="crash")]
    with pytest.raises(RankError, match="ZeroDivisionError"):
        run(cases, samples=10)
    assert [each.measurement.status for each in cases] == ["ok", "failed"]
    assert cases[0].measurement.seconds.median >= 0.03


def test_a_pool_that_cannot_start_is_skipped_only_if_optional(factory):
    def refuse():
        raise UnavailableError("no such launcher")

    rows = run([case(factory, [0, 0]), case(PoolFactory(refuse, optional=True), [0, 0])])
    assert [(row.status, row.reason) for row in rows] == [
        ("ok", None),
        ("skipped", "no such launcher"),
    ]
    with pytest.raises(UnavailableError):
        run([case(PoolFactory(refuse), [0, 0])])


def test_a_case_that_bypasses_the_emulated_link_fails(factory):
    bypassing = case(factory, [0, 0])
    bypassing.measurement.settings, bypassing.must_cross = {"emulated": {}}, 1000
    (row,) = run([bypassing])
    assert (row.status, row.seconds) == ("failed", None)
    assert "carried 0 bytes of the 1,000 that must cross" in row.reason
