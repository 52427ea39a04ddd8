"""Tests that `watch` follows real jobs under each launcher and framework, and finds faults."""

import json
import re
import runpy

import pytest
from made_up import command
from support import COLD_GRADWIRE, ROOT
from warm import REAL
from watching import FRAMEWORKS, PLANTED, PYTHON, TORCHRUN, WARM_PYTHON, line_of, named, run, watch

from gradwire import load_result
from gradwire.results.environment import environment_of
from gradwire.tracing.findings import job_findings

CAUSES = runpy.run_path(str(PLANTED))["CAUSES"]
# The recorder's hooks have to work whether the compiler is imported before them or after.
LAUNCHERS = {
    "compiled": [PYTHON],
    "accelerate": [WARM_PYTHON, REAL / "accelerate", "launch", "--cpu"],
}


def assert_follows_the_slow_loader(process, result):
    assert process.returncode == 0, process.stderr
    job = result.job
    assert (job.source, job.world_size, job.steps, result.complete) == ("watch", 2, 12, True)
    ids = [each.id for each in result.findings]
    assert not {"no-gradient-sync", "missing-no-sync"} & {*ids}
    assert ("straggler", [1]) in named(result.findings), process.stderr
    assert "its data loader" in result.findings[ids.index("straggler")].message
    for rank in job.ranks:
        assert sum(rank.breakdown.values()) == pytest.approx(rank.step_seconds)
    # Sleeping takes at least as long as asked, however busy the machine is. Some loaders read
    # ahead, and so load nothing in their last step.
    assert job.ranks[1].breakdown["data"] >= 0.07
    assert job.ranks[0].breakdown["waiting"] > job.ranks[1].breakdown["waiting"]
    return {(each.op, each.site): each for each in job.collectives}


def test_ddp_under_torchrun_has_the_same_output_and_weights(tmp_path):
    process, result = watch(tmp_path, "--trace-file trace.json", *TORCHRUN, FRAMEWORKS, "ddp")
    calls = assert_follows_the_slow_loader(process, result)
    gradients = calls["allreduce", line_of(FRAMEWORKS, '["loss"].backward()')]
    assert (gradients.calls_per_step, gradients.group_size) == (1, 2)
    assert gradients.bytes_per_step == 4 * (8 * 32 + 32 + 32 + 1)
    plain = run(tmp_path, *TORCHRUN, FRAMEWORKS, "ddp")
    assert sorted(process.stdout.splitlines()) == sorted(plain.stdout.splitlines()) != []
    own, report = process.stderr.split("\nWatched job: 2 ranks on 1 host")
    # torch's log lines have times and process IDs, and repeat while it retries a connection.
    assert {*re.sub(r"\d", "", own).splitlines()} == {*re.sub(r"\d", "", plain.stderr).splitlines()}
    assert "The other ranks wait for rank 1" in report

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    last_steps = [each for each in events if each["name"] == "step 12"]
    assert [each["pid"] for each in sorted(last_steps, key=lambda each: each["pid"])] == [1, 2]
    assert {"data", "compute", "optimizer", "allreduce", "wait"} <= {e["name"] for e in events}
    assert command("report", tmp_path / "job.json")[0] == 0
    page = (tmp_path / "job.html").read_text()
    assert page.count("<svg") == 3
    assert "The other ranks wait for rank 1" in page


@pytest.mark.parametrize(
    ("way", "ops"),
    [
        ("fsdp", {"allgather", "reduce_scatter"}),
        ("compiled", {"allreduce", "broadcast"}),
        ("own_optimizer", {"reduce_scatter", "allgather"}),
        ("ddp gradwire", {"allreduce", "broadcast"}),
        ("by_hand", {"allreduce"}),
        ("trainer", {"allreduce"}),
        ("accelerate", {"allreduce"}),
    ],
)
def test_each_way_to_train(way, ops, tmp_path):
    launcher = LAUNCHERS.get(way, [WARM_PYTHON])
    process, result = watch(tmp_path, "--ranks 2", *launcher, FRAMEWORKS, *way.split())
    calls = assert_follows_the_slow_loader(process, result)
    assert ops <= {op for op, site in calls if site.startswith("frameworks.py:")}
    assert "gradwire_recorder" not in process.stderr


@pytest.mark.parametrize("fixed", [False, True])
def test_the_flaw_of_the_job_that_make_run_watches(fixed, tmp_path):
    job = [WARM_PYTHON, ROOT / "examples/slow_job.py", *["--fixed"] * fixed]
    _, result = watch(tmp_path, "--ranks 2 --steps 12", *job)
    assert (("missing-no-sync", []) in named(result.findings)) != fixed


def test_lightning_which_starts_its_own_ranks(tmp_path):
    assert_follows_the_slow_loader(*watch(tmp_path, "", WARM_PYTHON, FRAMEWORKS, "lightning"))


def test_every_planted_cause_is_named_and_each_job_is_an_attempt(tmp_path):
    causes = [*CAUSES, "accumulation"]
    flags = ["--sleep", "0.06", "--kill-after", "8", "--steps", "25", "--width", "20000000"]
    flags += ["--seed", "3"]  # Unseeded, the uneven batches are sometimes too alike to be named.
    process, result = watch(tmp_path, "--hang-after 2s", PYTHON, PLANTED, *causes, *flags)
    jobs = dict(zip(causes, [*result.earlier_attempts, result.job], strict=True))
    found = {cause: named(job_findings(job, environment_of(result))) for cause, job in jobs.items()}
    missed = {cause: found[cause] for cause in CAUSES if CAUSES[cause] not in found[cause]}
    assert not missed, process.stderr
    assert jobs["accumulation"].reductions_per_update == 1
    assert jobs["missing-no-sync"].reductions_per_update == 2


def test_under_mpirun_each_rank_may_have_a_watch_of_its_own(tmp_path):
    variables = "RANK=$PMI_RANK WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    inner = (
        f"{variables} exec {COLD_GRADWIRE} watch --out job.json -- {WARM_PYTHON} {FRAMEWORKS} ddp"
    )
    process = run(tmp_path, REAL / "mpiexec", "-n", 2, "sh", "-c", inner)
    assert_follows_the_slow_loader(process, load_result(tmp_path / "job.json"))
    assert process.stderr.count("Watched job") == 1
    assert "the report is on the host of rank 0" in process.stderr
    assert not [*tmp_path.glob("*.records.json")]


def on_two_hosts(folder, flags, *job):
    """Runs a `watch` on each of two emulated hosts, each in a folder of its own."""
    inner = f'mkdir $RANK && cd $RANK && exec {COLD_GRADWIRE} watch --out job.json {flags} -- "$@"'
    outer = [COLD_GRADWIRE, "watch", "--emulate-hosts", 2, "--link", "200mbit", "--"]
    return run(folder, *outer, "sh", "-c", inner, "-", WARM_PYTHON, *job)


def test_two_hosts_report_through_the_store_and_their_slow_link_is_found(tmp_path):
    job = [PLANTED, "exposed-communication", "--sleep", 0.01, "--width", 1_000_000]
    process = on_two_hosts(tmp_path, "--link 10gbit --steps 14", *job)
    assert process.returncode == 0, process.stderr
    result = load_result(tmp_path / "0/job.json")
    assert [each.host for each in result.job.ranks] == ["host0", "host1"]
    assert (result.job.steps, result.job.measured_steps, result.job.partial_steps) == (14, 11, 0)
    assert {"slow-link", "exposed-communication"} <= {each.id for each in result.findings}
    # 4.5 MB cannot cross a link of 25 MB/s any faster.
    assert result.job.mean_part("transfer") > 0.15
    assert not [*(tmp_path / "1").iterdir()]


def test_without_a_store_each_host_keeps_records_that_import_merges(tmp_path):
    script = FRAMEWORKS.read_text().replace(
        '*backend or ["gloo"]',
        f'"gloo", "file://{tmp_path}/store", rank=int(os.environ["RANK"]), world_size=2',
    )
    (tmp_path / "job.py").write_text(script)
    process = on_two_hosts(tmp_path, "", tmp_path / "job.py", "ddp")
    records = sorted(tmp_path.glob("*/*.records.json"))
    assert [each.name for each in records] == ["job.rank0.records.json", "job.rank1.records.json"]
    assert "transfer is an upper bound" in process.stderr
    assert command("import", records[0], tmp_path / "1", "--out", tmp_path / "all.json")[0] == 0
    assert_follows_the_slow_loader(process, load_result(tmp_path / "all.json"))


def test_spawned_ranks_with_two_optimizers(tmp_path):
    process, result = watch(tmp_path, "", PYTHON, FRAMEWORKS.with_name("spawned.py"))
    assert (process.returncode, result.job.world_size, result.job.steps) == (0, 2, 12)
    assert ("straggler", [1]) in named(result.findings)
    assert result.job.reductions_per_update == 1
