"""Tests `predict --from` on made-up jobs, against the same jobs made up with the change."""

from dataclasses import replace

import pytest
from made_traces import MadeUpJob, imported
from made_up import command, saved
from test_job_findings import job_of, step_of

from gradwire import load_result
from gradwire.results.schema import Result
from gradwire.tracing.trace import Collective, Phase, StepTrace

# Four buckets of 10 MB, each of which takes as long as it does on a link of 10 Gbit/s.
ON_THE_WIRE = 1e7 / (1.25e9 * 1448 / 1514) * 1e6
JOB = MadeUpJob(buckets=4, bucket_elements=2_500_000, transfer=ON_THE_WIRE)


def result_of(job, folder, *flags):
    imported(folder, job.write(folder / "traces"), *flags)
    return folder / ".result.json"


def replayed(file, flags=""):
    """Returns the seconds of each row by its change, the replay's error, and the output."""
    status, out, errors = command(
        "predict", "--from", file, *flags.split(), "--out", file.parent / "p"
    )
    assert status == 0, errors
    rows = load_result(file.parent / "p").measurements
    return (
        {row.settings["change"]: row.seconds.median for row in rows},
        rows[0].prediction.replay_error,
        out,
    )


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ("--link 1gbit", {"transfer": 10 * ON_THE_WIRE}),
        ("--link 40gbit", {"transfer": ON_THE_WIRE / 4}),
        ("--hosts 8", {"transfer": ON_THE_WIRE * 2 * 7 / 8}),
        ("--wire-dtype bfloat16", {"transfer": ON_THE_WIRE / 2}),
        ("--bucket-bytes 40MB", {"buckets": 1, "transfer": 4 * ON_THE_WIRE}),
        ("--bucket-bytes 5MB", {"buckets": 8, "transfer": ON_THE_WIRE / 2}),
    ],
)
def test_a_change_is_predicted_as_the_changed_job_runs(tmp_path, flags, changes):
    rows, error, out = replayed(result_of(JOB, tmp_path, "--hosts", 2, "--link", "10gbit"), flags)
    real = load_result(result_of(replace(JOB, **changes), tmp_path)).job.step_seconds
    assert error == pytest.approx(0, abs=1e-3)
    assert next(iter(rows)) == "as it was"
    assert [*rows.values()][1] == pytest.approx(real, rel=0.01)
    assert out.count("0.0%") == 2


def test_small_buckets_each_pay_the_latency_and_halving_them_costs_nothing(tmp_path):
    file = result_of(JOB, tmp_path, "--hosts", 2, "--link", "10gbit")

    def seconds(flags):
        return [*replayed(file, flags)[0].values()][1]

    assert seconds("--bucket-bytes 20000 --latency 1ms") > 2000 * 2e-3
    small = "--bucket-bytes 100KiB --link 100gbit"
    assert seconds(f"{small} --wire-dtype float16") <= seconds(small)


def test_accumulating_adds_the_data_and_both_passes(tmp_path):
    was, more = replayed(result_of(JOB, tmp_path), "--accumulate 3")[0].values()
    assert more - was == pytest.approx(2 * 0.0485, abs=1e-4)


def test_without_its_straggler_a_job_of_many_ranks_is_the_healthy_one(tmp_path):
    job = replace(JOB, ranks=12)
    rows, error, _ = replayed(
        result_of(replace(job, slower={7: 2}), tmp_path), "--without-straggler"
    )
    healthy = load_result(result_of(job, tmp_path)).job.step_seconds
    assert (rows["rank 7 on time"], error) == pytest.approx((healthy, 0), abs=2e-4)


def test_a_faster_link_does_not_help_a_job_that_did_not_fill_its_own(tmp_path):
    was, faster = replayed(
        result_of(JOB, tmp_path, "--hosts", 2, "--link", "400gbit"), "--link 800gbit"
    )[0].values()
    assert faster == pytest.approx(was, rel=0.01)


def test_with_no_change_named_it_tries_the_usual_ones(tmp_path):
    rows, _, out = replayed(result_of(JOB, tmp_path, "--hosts", 2, "--link", "10gbit"))
    assert [*rows] == [
        "as it was", "a link of 20.0 Gbit/s", "buckets of 4 MiB", "buckets of 100 MiB",
        "bfloat16 on the wire (lossy)", "int8 on the wire (lossy)", "int4 on the wire (lossy)",
        "diloco every 30 steps (lossy)", "2 micro-batches, reduced once",
    ]  # fmt: skip
    assert "Its measured step is" in out
    assert command("report", tmp_path / "p", "--out", tmp_path / "p.html")[0] == 0


def watched(steps, folder):
    return saved(Result(complete=True, measurements=[], job=job_of(steps)), folder / "job.json")


def ddp_step(number, passes=1, bucket=0.02):
    """Returns a step as `watch` sees it: in each pass, two launches and one wait for both."""
    calls, phases, now = [], [], 0.0
    for index in range(1, passes + 1):
        ended = max(now + 0.02 + 2 * bucket, now + 0.03 + bucket)
        for launch, sequence in ((now + 0.02, 2 * index), (now + 0.03, 2 * index + 1)):
            calls.append(
                Collective(
                    "allreduce", launch, launch, True, 10**7, "0", sequence, "a", "ddp", index, 4
                )
            )
        calls.append(calls[-1]._replace(op="wait", end=ended, bytes=None))
        phases.append(Phase("compute", now, now := ended))
    phases.append(Phase("optimizer", now, now + 0.01))
    fields = {
        "seconds": now + 0.01,
        "phases": phases,
        "collectives": calls,
        "backward_passes": passes,
    }
    return [StepTrace(source="watch", rank=rank, step=number, **fields) for rank in (0, 1)]


def test_a_watched_job_gets_its_transfers_from_its_waits(tmp_path):
    file = watched(map(ddp_step, range(20)), tmp_path)
    rows, error, _ = replayed(file, "--hosts 2 --ranks-per-host 1 --link 1gbit")
    on_the_wire = ON_THE_WIRE * 1e-5
    assert (error, [*rows.values()][1]) == pytest.approx(
        (0, ddp_step(0, 1, on_the_wire)[0].seconds), abs=5e-4
    )


def test_a_finding_says_what_no_sync_would_gain(tmp_path):
    file = watched((ddp_step(number, passes=2) for number in range(20)), tmp_path)
    assert command("report", file, "--out", tmp_path / "a.md")[0] == 0
    # The step takes 130 ms, of which the first pass waits for 30.
    assert "1.30x as fast with one reduction" in (tmp_path / "a.md").read_text()


def test_a_long_run_keeps_few_steps_and_still_replays_to_its_mean(tmp_path):
    steps = (step_of(n, [0.1 + 2 * (n % 500 == 7), 0.1 + 0.01 * (n % 2)]) for n in range(2000))
    file = watched(steps, tmp_path)
    assert len(load_result(file).job.replay) == 128
    assert replayed(file)[1] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--link 1gbit", "give --hosts 2"),
        ("--hosts 2", "give --link"),
        ("--params 1e9", "leave out --params"),
        ("--bucket-bytes 1KiB", "give --bucket-bytes 16KiB or more"),
        ("--latency 1ms", "no link or latency"),
    ],
)
def test_what_a_job_cannot_answer_is_refused(tmp_path, flags, words):
    status, _, errors = command("predict", "--from", result_of(JOB, tmp_path), *flags.split())
    assert (status, words in errors) == (2, True), errors
