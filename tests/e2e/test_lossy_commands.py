"""Tests what the commands measure and advise for the lossy options."""

import sys

import pytest
from made_up import command
from support import gradwire

from gradwire import Plan, load_result
from gradwire.results.ranking import name_of

HOSTS = ["--emulate-hosts", 2, "--link", "200mbit"]


def _rows(tmp_path, *words, run=gradwire):
    """Runs a command, and returns what it printed, its rows by name, and its findings by id."""
    done = run(*words, "--out", tmp_path / "a.json")
    status, out, errors = done if run is command else (done.returncode, done.stdout, done.stderr)
    assert status == 0, out + errors
    result = load_result(tmp_path / "a.json")
    assert {row.status for row in result.measurements} == {"ok"}
    rows = {name_of(row): row for row in result.measurements}
    return " ".join(out.split()), rows, {each.id: each for each in result.findings}


def test_allreduce_checks_quantised_sums_and_counts_their_bytes(tmp_path):
    words = ["--sizes", "4MB", "--backend", "gradwire,gloo,mpi", "--iters", 2, "--ranks", 4]
    _, rows, _ = _rows(
        tmp_path, "allreduce", *words, "--emulate-hosts", 2, "--wire-dtype", "int8,int4"
    )
    timed = [row for row in rows.values() if row.backend != "limit"]
    assert len(timed) == 6
    for row in timed:
        fewer, error = {"int8": (3.94, 0.0085), "int4": (7.76, 0.155)}[row.settings["wire_dtype"]]
        assert 0.9 * fewer < 2 * row.bytes / row.link_bytes < fewer
        assert row.relative_error == pytest.approx(error, rel=0.15)


def test_train_times_whole_periods_beside_torchs_hooks(tmp_path):
    words = ["--model", "mlp-small", "--strategy", "diloco,ddp", "--wire-dtype", "int4"]
    out, rows, findings = _rows(tmp_path, "train", *words, *HOSTS, "--sync-every", 10, "--iters", 8)
    diloco, exact = rows.pop("diloco (gradwire, int4, every 10 steps)"), rows["ddp (gloo)"]
    lossy = {"ddp (gloo, float16)", "ddp (gloo, int4)", "powersgd (gloo)"}
    assert rows.keys() == {"ddp (gloo)", "none", *lossy}
    assert diloco.calls_per_sample == 10
    assert 55 < exact.link_bytes / diloco.link_bytes < 80
    assert 1.9 < exact.link_bytes / rows["ddp (gloo, float16)"].link_bytes < 2.1
    assert exact.link_bytes > 10 * rows["powersgd (gloo)"].link_bytes
    assert diloco.parts[0]["transfer"] > 0
    assert "Lossy, and so not the same training" in out
    assert "faster-strategy" not in findings
    assert "It is lossy" in findings["faster-lossy-option"].message
    assert findings["faster-lossy-option"].fix.endswith("lossy")


def test_tune_tries_lossy_options_that_are_named_and_says_that_they_are(tmp_path):
    words = ["--model", "mlp-small", "--emulate-hosts", 2, "--link", "50mbit", "--launches", 1]
    words += ["--strategy", "allreduce,ddp", "--backend", "gloo", "--wire-dtype", "int4"]
    out, _, _ = _rows(tmp_path, "tune", *words, "--budget", "24s", "--plan-out", tmp_path / "plan")
    assert Plan.load(tmp_path / "plan").wire_dtype == "int4"
    assert "QuantizedState(bits=4), quantized_hook) # lossy" in out
    assert out.count(", but lossy") >= 2


MODEL = ["predict", "--params", "1e8", "--hosts", 2, "--link", "1gbit", "--latency", "0us"]


def test_predict_shows_lossy_options_only_when_named(tmp_path):
    _, rows, findings = _rows(tmp_path, *MODEL, "--compute-ms", 100, run=command)
    assert not [name for name in rows if "diloco" in name or "powersgd" in name]
    assert "lossy" not in findings["recommendation"].message
    lossy = ["--compute-ms", 100, "--wire-dtype", "int4", "--sync-every", 20]
    _, rows, findings = _rows(tmp_path, *MODEL, *lossy, run=command)
    exact, int4 = 4e8 / 125e6, 1e8 * (0.5 + 4 / 256) / 125e6
    assert {
        name: row.exchange_seconds for name, row in rows.items() if "ddp" in name
    } == pytest.approx(
        {"ddp (gloo)": exact, "ddp (gloo, float16)": exact / 2, "ddp (gloo, int4)": int4}
    )
    assert rows["ps (gradwire, int4)"].exchange_seconds == pytest.approx((exact + int4) / 2)
    diloco = rows["diloco (gradwire, int4, every 20 steps)"]
    assert diloco.seconds.median == pytest.approx(0.1 + int4 / 20)
    assert diloco.prediction.state_bytes == 1e8 * (16 + 16 + 4)
    assert rows["powersgd (gloo)"].exchange_seconds == pytest.approx(exact * 8 / 625)
    assert "use diloco with int4 on the wire, which is lossy" in findings["recommendation"].message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --sync-every 5", "add diloco to --strategy"),
        ("train --strategy allreduce --algorithm ring --wire-dtype int8", "its own algorithm"),
        ("allreduce --algorithm ring --wire-dtype int4", "add native to --algorithm"),
        ("allreduce --dtype int32 --wire-dtype int4", "cannot carry int32"),
        ("tune --model mlp --wire-dtype int2", "use float16, bfloat16, int8, int4"),
        ("predict --params 1e6 --strategy ddp --sync-every 5", "add diloco to --strategy"),
    ],
)
def test_flags_that_cannot_work_are_refused(line, message):
    status, _, errors = command(*line.split())
    assert (status, message in errors) == (2, True), errors


JOB = """
import sys, torch, torch.distributed as dist
from gradwire.hooks import QuantizedState, quantized_hook
dist.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(700, 700))
if sys.argv[1:]:
    ddp.register_comm_hook(QuantizedState(), quantized_hook)
optimizer = torch.optim.SGD(ddp.parameters())
for _ in range(100):
    optimizer.zero_grad()
    ddp(torch.ones(4, 700)).sum().backward()
    optimizer.step()
"""


def test_watch_suggests_the_hook_and_understands_it(tmp_path):
    (tmp_path / "job.py").write_text(JOB)

    def watch(*arguments):
        words = ["watch", *HOSTS, "--steps", 20, "--out", tmp_path / "job.json", "--"]
        done = gradwire(*words, sys.executable, tmp_path / "job.py", *arguments)
        assert done.returncode == 0, done.stderr
        result = load_result(tmp_path / "job.json")
        return result.job, {each.id: each for each in result.findings}

    job, findings = watch()
    fix = findings["exposed-communication"].fix
    assert "Lossy options send less: DDP's fp16_compress_hook, gradwire.hooks.quantized_hook" in fix
    assert "with int8 gradients, which is lossy" in fix
    replay = ["predict", "--from", tmp_path / "job.json", "--sync-every", 10]
    as_it_was, diloco = _rows(tmp_path, *replay, run=command)[1].values()
    exposed = as_it_was.prediction.exposed_seconds
    assert diloco.prediction.exposed_seconds == pytest.approx(exposed / 10, rel=0.2)
    hooked, findings = watch("with the hook")
    assert {each.role for each in hooked.collectives if each.op == "alltoall"} == {"hook"}
    sent = [sum(each.bytes_per_step for each in one.collectives) for one in (job, hooked)]
    assert 3.8 < sent[0] / sent[1] < 4
    assert not findings.keys() & {"no-gradient-sync", "missing-no-sync"}
    assert "quantized_hook" not in findings["exposed-communication"].fix
