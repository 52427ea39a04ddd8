"""Tests the analysis of a watched job on steps whose true parts are known."""

import random

import msgspec
import pytest
from made_up import command, saved

from gradwire.results.environment import Environment
from gradwire.results.schema import Result
from gradwire.tracing.findings import job_findings
from gradwire.tracing.summary import JobSummary
from gradwire.tracing.trace import Collective, Phase, StepTrace
from gradwire.watch.report import render_job

MODEL_BYTES = 4 * 10**6


def step_of(step, work, data=None, transfer=0.004, role="ddp"):
    """Returns one step of all ranks. Each loads, computes, all-reduces and updates."""
    data = data or [0.001] * len(work)
    done = max(map(sum, zip(data, work, strict=True))) + transfer
    traces = []
    for rank, (loading, computing) in enumerate(zip(data, work, strict=True)):
        identity = "0:0", step + 1, "train.py:9", role, 1
        phases = [
            ("data", 0, loading),
            ("compute", loading, done),
            ("optimizer", done, done + 0.002),
        ]
        trace = StepTrace(source="test", rank=rank, step=step, backward_passes=1)
        trace.start, trace.seconds = 1000.0 * rank, done + 0.003
        trace.phases = [Phase(*each) for each in phases]
        trace.collectives = [
            Collective("allreduce", loading + computing, done, True, MODEL_BYTES, *identity)
        ]
        traces.append(trace)
    return traces


def job_of(steps, ranks=2):
    summary = JobSummary(ranks, lambda _: ranks)
    summary.parameter_bytes, count = MODEL_BYTES, 0
    for traces in steps:
        summary.add(traces)
        count += 1
    job = summary.as_job("watch", dict.fromkeys(range(ranks), "a"))
    job.steps = count
    return job


def named(job):
    return [(each.id, [*each.ranks]) for each in job_findings(job, Environment())]


def jitter(ranks):
    return [random.gauss(0.1, 0.003) for _ in range(ranks)]


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)


def test_the_parts_are_exact_and_the_late_rank_is_the_one_that_waits_least():
    job = job_of(step_of(step, [0.05, 0.08]) for step in range(30))
    common = {"data": 0.001, "transfer": 0.004, "optimizer": 0.002, "other": 0.001}
    assert job.ranks[0].breakdown == pytest.approx(common | {"compute": 0.05, "waiting": 0.03})
    assert job.ranks[1].breakdown == pytest.approx(common | {"compute": 0.08, "waiting": 0})
    (finding,) = job_findings(job, Environment())
    assert (finding.id, finding.ranks, finding.seconds) == ("straggler", (1,), pytest.approx(0.03))
    assert "in 27 of 27 steps" in finding.message


@pytest.mark.parametrize("ranks", [1, 2, 8, 64])
def test_a_healthy_job_with_jitter_and_one_stall_gets_no_finding(ranks):
    steps = [step_of(step, jitter(ranks)) for step in range(60)]
    steps[30] = step_of(30, [1.0, *jitter(ranks - 1)])
    assert named(job_of(steps, ranks)) == []


def test_all_ranks_of_a_slow_host_are_named():
    steps = (step_of(n, [*jitter(4), *(each + 0.05 for each in jitter(4))]) for n in range(40))
    assert named(job_of(steps, 8)) == [("straggler", [4, 5, 6, 7])]


@pytest.mark.parametrize("ranks", [2, 8])
def test_batches_that_differ_threefold_are_uneven_work(ranks):
    steps = (step_of(n, [random.uniform(0.05, 0.15) for _ in range(ranks)]) for n in range(100))
    assert named(job_of(steps, ranks)) == [("uneven-work", [])]


def test_a_little_waiting_is_uneven_work_only_if_the_batches_differ():
    def steps(differ):
        for number in range(60):
            work = random.sample([0.08, 0.1], 2)
            traces = step_of(number, work)
            for trace, seconds in zip(traces, work, strict=True):
                trace.batch_elements = round(1000 * seconds) if differ else 100
            yield traces

    assert named(job_of(steps(differ=False))) == []
    (finding,) = job_findings(job_of(steps(differ=True)), Environment())
    assert (finding.id, "11% larger than their mean" in finding.message) == ("uneven-work", True)


def test_batches_of_two_very_different_sizes_are_uneven_work_and_no_long_steps():
    steps = (step_of(n, random.choices([0.03, 0.18], [2, 1], k=2)) for n in range(60))
    assert named(job_of(steps)) == [("uneven-work", [])]


def test_a_stall_at_each_epochs_start_is_slow_data_once():
    steps = (step_of(n, jitter(2), [0.001 if n % 10 else 0.5] * 2) for n in range(53))
    (finding,) = job_findings(job_of(steps), Environment())
    assert (finding.id, finding.seconds) == ("slow-data", pytest.approx(0.05, rel=0.05))
    assert "persistent_workers" in finding.fix


def test_model_parallel_collectives_get_no_data_parallel_advice():
    def job(role):
        return job_of(step_of(n, [0.05, 0.05], transfer=0.05, role=role) for n in range(20))

    assert (named(job("ddp")), named(job("model"))) == ([("exposed-communication", [])], [])


def test_ddp_is_advised_only_to_a_job_that_lacks_it():
    job = job_of(step_of(step, [0.05] * 2, transfer=0.05, role="other") for step in range(30))
    assert "DistributedDataParallel" in job_findings(job, Environment())[0].fix
    job.collectives += job_of(step_of(step, [0.05] * 2) for step in range(30)).collectives
    assert "DistributedDataParallel" not in job_findings(job, Environment())[0].fix


def test_a_gpus_launch_times_are_not_judged():
    job = job_of(step_of(step, [0.05, 0.5]) for step in range(30))
    job.on_gpu = True
    assert named(job) == [("inconclusive", [])]


def profiled_on_gpus(work, busy, usual=None):
    """Returns a job over Gloo whose kernels take `busy` in each step, profiled or `usual`."""
    job = job_of(step_of(step, work) for step in range(30))
    job.on_gpu = job.profiled = True
    for rank in job.ranks:
        span = 7 * rank.step_seconds
        rank.device = {"span": span, "compute": 7 * busy, "idle": span - 7 * busy}
    job.timeline.step_seconds = [job.step_seconds] * 7 + [1] + [usual or job.step_seconds] * 20
    return job


def test_the_time_that_the_profiler_adds_is_not_an_idle_gpu():
    assert named(profiled_on_gpus([0.092] * 2, busy=0.04, usual=0.05)) == []
    (found,) = job_findings(profiled_on_gpus([0.092] * 2, busy=0.02, usual=0.075), Environment())
    assert "launch work for 50.0 ms of a 75.0 ms step (67%)" in found.message


def test_a_gpu_that_waits_for_gloo_is_not_blamed_on_its_host():
    assert named(profiled_on_gpus([0.02, 0.1], busy=0.02)) == [("straggler", [1])]


@pytest.mark.parametrize(("usual", "is_given"), [(0.08, True), (0.002, False), (0.074, False)])
def test_the_hosts_step_is_given_unless_the_host_ran_ahead(usual, is_given):
    job = profiled_on_gpus([0.092] * 2, busy=0.08, usual=usual)  # and 4 ms of exposed transfer
    text = "".join(
        map(str, render_job(Result(complete=True, environment={}, measurements=[], job=job)))
    )
    assert ("a step usually took 80.0 ms" in text) == ("usually" in text) == is_given
    job.timeline.steps_per_bin = 512
    text = "".join(
        map(str, render_job(Result(complete=True, environment={}, measurements=[], job=job)))
    )
    assert ("80.0 ms, in means of 512 steps" in text) == is_given


@pytest.mark.slow
def test_the_summary_does_not_grow_with_the_steps():
    short, long = (job_of(step_of(n, jitter(2)) for n in range(count)) for count in (259, 30_000))
    assert len(msgspec.json.encode(long)) < 1.2 * len(msgspec.json.encode(short)) < 70_000
    assert long.step_seconds == pytest.approx(sum(long.timeline.step_seconds) / 234, rel=1e-3)


def test_compare_says_which_part_changed_and_can_gate_on_it(tmp_path):
    def file(name, data):
        job = job_of(step_of(n, jitter(2), [data] * 2) for n in range(60))
        return saved(Result(complete=True, measurements=[], job=job), tmp_path / name)

    old, same, new = file("old.json", 0.001), file("same.json", 0.001), file("new.json", 0.05)
    status, out, _ = command("compare", old, new, "--fail-slower", "10%")
    assert (status, "The part that grew most is data." in out, "+49.0 ms" in out) == (1, True, True)
    status, out, _ = command("compare", old, same, "--fail-slower", "10%")
    assert (status, "The part that" in out) == (0, False)


def test_names_from_the_job_stay_text_in_a_report(tmp_path):
    job = job_of(step_of(n, jitter(2)) for n in range(20))
    job.ranks[0].host = job.collectives[0].site = "<img src=x>\x1b[2J"
    path = saved(Result(complete=True, measurements=[], job=job), tmp_path / "a.json")
    assert command("report", path, "--out", tmp_path / "a.md")[0] == 0
    text = (tmp_path / "a.md").read_text()
    assert ("<img" in text, "\x1b" in text, text.count("&lt;img")) == (False, False, 2)
