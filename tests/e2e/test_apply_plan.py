"""Tests `watch --plan` and `tune -- COMMAND`, on a job that imports nothing of Gradwire."""

import pytest
import torch
from made_up import command
from support import COLD_GRADWIRE, ROOT
from watching import PYTHON, WARM_PYTHON, run, watch

from gradwire import Plan, load_result

JOB = [WARM_PYTHON, ROOT / "benchmarks/plain_job.py", "--width", 300, "--batch", 8]
GRADIENT_BYTES = 4 * (785 * 300 + 2 * 301 * 300 + 301 * 10)


def _train(folder, plan, python=WARM_PYTHON):
    """Returns what `watch` printed, what it saw of the job, and the weights."""
    if plan:
        plan.save(folder / "plan.json")
    flags = "--ranks 2" + " --plan plan.json" * bool(plan)
    # Before DDP, it takes the step with which `get_state_dict` makes an optimizer's state.
    before = "    torch.optim.SGD(network.parameters(), lr=0).step()\n    model = network if"
    (folder / "job.py").write_text(JOB[1].read_text().replace("    model = network if", before))
    job = [python, "job.py", *JOB[2:]]
    process, result = watch(folder, flags, *job, "--steps", 12, "--save", "weights.pt")
    assert process.returncode == 0, process.stderr
    return process.stderr, result.job, torch.load(folder / "weights.pt")


def test_a_plan_changes_the_backend_the_buckets_and_the_wire_type(tmp_path):
    _, job, stock = _train(tmp_path, None)
    assert (job.backend, job.collectives[0].calls_per_step) == ("gloo", 1)

    printed, job, weights = _train(tmp_path, Plan(bucket_bytes=2**17), PYTHON)
    assert 'with the plan, the backend is "gradwire" in place of "gloo"' in printed
    assert printed.count("with the plan, DDP's bucket_cap_mb is 0.125") == 1
    assert (job.backend, job.collectives[0].calls_per_step) == ("gradwire", 3)
    torch.testing.assert_close(weights, stock, rtol=0, atol=0)

    for wire, share in (("bfloat16", 1 / 2), ("int8", 1 / 4)):
        printed, job, weights = _train(tmp_path, Plan(backend="gloo", wire_dtype=wire))
        assert f"sends gradients as {wire}, which is lossy" in printed
        largest = max(each.bytes_per_step for each in job.collectives)
        assert (job.backend, largest) == ("gloo", pytest.approx(share * GRADIENT_BYTES, rel=0.03))
        torch.testing.assert_close(weights, stock, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--own-hook", "registers a communication hook of its own"),
        ("--without-ddp", "trains without DistributedDataParallel"),
        ("--steps=5", "needs gradwire.backend in the job's environment"),
    ],
)
def test_what_cannot_be_applied_ends_the_job_before_its_first_step(flag, reason, tmp_path):
    Plan(wire_dtype="float16").save(tmp_path / "plan.json")
    hidden = "import sys; sys.modules['gradwire'] = None\n" * ("environment" in reason)
    (tmp_path / "job.py").write_text(hidden + JOB[1].read_text())
    python = PYTHON if hidden else WARM_PYTHON  # which has imported Gradwire already
    job = [python, "job.py", "--width", 8, "--steps", 1, "--save", "weights.pt", flag]
    process = run(tmp_path, COLD_GRADWIRE, "watch", "--ranks", 2, "--plan", "plan.json", "--", *job)
    assert (process.returncode, (tmp_path / "weights.pt").exists()) == (2, False)
    assert reason in process.stderr
    assert "ddp.register_comm_hook(None, fp16_compress_hook)" in process.stderr


def test_a_plan_that_replaces_ddp_is_refused_with_the_line_to_write(tmp_path):
    Plan(strategy="ps").save(plan := tmp_path / "plan.json")
    status, _, errors = command("watch", "--plan", plan, "--", "touch", tmp_path / "ran")
    assert (status, (tmp_path / "ran").exists()) == (2, False)
    assert 'gradwire.DistributedOptimizer(optimizer, module, strategy="ps")' in errors


def test_tune_starts_nothing_without_consent(tmp_path):
    status, _, errors = command("tune", "--", "touch", tmp_path / "ran")
    assert (status, (tmp_path / "ran").exists()) == (2, False)
    assert "can overwrite the job's checkpoints and logs" in errors
    assert "add --yes" in errors


def test_tune_confirms_a_named_wire_type_on_a_slow_link(tmp_path):
    flags = """tune --yes --emulate-hosts 2 --link 50mbit --backend gloo --wire-dtype int4
        --launches 2 --out tuned.json --plan-out plan.json --"""
    process = run(tmp_path, COLD_GRADWIRE, *flags.split(), *JOB)
    assert process.returncode == 0, process.stderr
    # The link's rate is a limit, so eight times the bytes take longer however busy the machine is.
    assert Plan.load(tmp_path / "plan.json") == Plan(backend="gloo", wire_dtype="int4")
    assert "ddp.register_comm_hook(QuantizedState(bits=4), quantized_hook)" in process.stdout
    result = load_result(tmp_path / "tuned.json")
    confirmed = [row for row in result.measurements if row.settings["stage"] == "confirmation"]
    assert [len(row.samples) for row in confirmed] == [2, 2]
    assert [each.id for each in result.findings] == ["faster-plan"]
    assert "It is lossy" in result.findings[0].message
    assert "plain_job" not in (tmp_path / "tuned.json").read_text()
    assert command("report", tmp_path / "tuned.json", "--out", tmp_path / "tuned.md")[0] == 0
    assert "as written (gloo)" in (tmp_path / "tuned.md").read_text()


def test_tune_shows_why_the_job_failed(tmp_path):
    job = ["sh", "-c", "echo no such dataset; exit 3"]
    process = run(tmp_path, COLD_GRADWIRE, "tune", "--yes", "--plan-out", "plan.json", "--", *job)
    assert (process.returncode, [*tmp_path.iterdir()]) == (1, [])
    assert "ended with status 3" in process.stderr
    assert "no such dataset" in process.stderr
