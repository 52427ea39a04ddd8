"""Tests the search of `tune -- COMMAND` on made-up step times."""

import copy
import random

import msgspec
import pytest
from support import ROOT

from gradwire import GradwireError, Plan, UsageError, load_result
from gradwire.benchmarks.train.advice import plan_of
from gradwire.benchmarks.tune.job_report import REPORT, winner_of
from gradwire.benchmarks.tune.job_runs import JobFailedError, JobRun, PlanRefusedError
from gradwire.benchmarks.tune.job_search import JobTuning
from gradwire.render.findings import all_findings
from gradwire.results.schema import Result

WATCHED = load_result(ROOT / "tests/released/result-1-watched.json")


class MadeUpRunner:
    """Gives runs whose step takes `seconds(plan)`, with noise. Each takes 8 s on its own clock."""

    def __init__(self, seconds, **job):
        self.seconds, self.job, self.plans, self.now = seconds, job, [], 0
        self.noise = random.Random(0)

    def run(self, plan, steps, most_seconds):
        mean = self.seconds(plan) * self.noise.gauss(1, 0.02)
        self.plans.append(plan)
        self.now += 8
        result = copy.deepcopy(WATCHED)
        times = [mean * self.noise.gauss(1, 0.03) for _ in range(steps - 3)]
        timeline = msgspec.structs.replace(result.job.timeline, step_seconds=times)
        backend = plan.backend if plan else "gloo"
        fields = {"timeline": timeline, "backend": backend} | self.job
        result.job = msgspec.structs.replace(result.job, **fields)
        return JobRun(result, 8)


@pytest.fixture
def tune(monkeypatch):
    def tuned(runner, wires=(), buckets=()):
        monkeypatch.setattr("gradwire.benchmarks.tune.job_search._now", lambda: runner.now)
        result = Result(complete=False, measurements=[])
        JobTuning(runner, result, 150, None, [], buckets, wires, print, lambda: None).measure()
        return result

    return tuned


def test_a_faster_backend_is_confirmed_in_turns_within_the_budget(tune):
    runner = MadeUpRunner(lambda plan: 0.07 if plan else 0.1)
    result = tune(runner)
    ours = Plan(backend="gradwire")
    assert plan_of(winner_of(result)) == ours
    assert runner.plans[2:8] == [None, ours, ours, None, None, ours]
    assert 120 < runner.now <= 150


def test_a_candidate_that_was_lucky_in_the_search_is_not_advised(tune):
    runner = MadeUpRunner(lambda plan: 0.05 if len(runner.plans) == 1 else 0.1)
    result = tune(runner)
    assert winner_of(result) is None
    assert [each.id for each in all_findings(result, [REPORT])] == ["no-clear-gain"]


def test_a_refused_candidate_is_left_out_with_its_reason(tune):
    def seconds(plan):
        if plan and plan.wire_dtype:
            raise PlanRefusedError("the job has a hook")
        return 0.1 if not plan else 0.05 if plan.bucket_bytes else 0.08

    result = tune(MadeUpRunner(seconds), ["int8"], [2**20])
    assert plan_of(winner_of(result)) == Plan(backend="gradwire", bucket_bytes=2**20)
    assert 'wire_dtype="int8": the job has a hook' in result.workload["notes"][-1]


@pytest.mark.parametrize(("ranks", "reason"), [(1, "no communication"), (4, "on other hosts")])
def test_a_job_that_cannot_be_tuned_is_started_only_once(tune, ranks, reason):
    runner = MadeUpRunner(lambda _: 0.1, world_size=ranks)
    with pytest.raises(UsageError, match=reason):
        tune(runner)
    assert runner.plans == [None]


def _raising(error):
    def seconds(plan):
        if plan:
            raise error
        return 0.1

    return MadeUpRunner(seconds)


def test_a_job_that_fails_with_every_candidate_is_an_error_and_no_verdict(tune):
    with pytest.raises(GradwireError, match='with backend="gradwire", it crashed'):
        tune(_raising(JobFailedError("it crashed")))


def test_where_every_candidate_is_refused_nothing_is_said_to_be_compared(tune):
    (finding,) = all_findings(tune(_raising(PlanRefusedError("it has pg_options"))), [REPORT])
    assert "nothing was compared" in finding.message
