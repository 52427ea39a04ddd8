"""`gradwire train`, run as a user runs it."""

import json
import os

import pytest
from support import SLOW_LOADERS, gradwire

from gradwire import Plan, load_result
from gradwire.results.throughput import mean_step, throughput


def _rows(path):
    result = load_result(path)
    assert result.complete
    return {(row.settings["strategy"], row.backend, row.ranks): row for row in result.measurements}


def test_every_strategy(tmp_path):
    flags = ["--model", "mlp-small", "--strategy", "ps,allreduce,simple,ddp,zero,single"]
    run = gradwire("train", *flags, "--iters", 3, "--out", tmp_path / "a.json")
    assert run.returncode == 0, run.stderr
    assert "synthetic data, batch 1 per rank" in run.stdout
    rows = _rows(tmp_path / "a.json")
    whole = 2 * 4 * 203_530
    assert {key[:2]: round(sum(row.optimizer_bytes) / whole) for key, row in rows.items()} == {
        ("ps", "gradwire"): 1,
        ("allreduce", "gradwire"): 2,
        ("simple", "gradwire"): 2,
        ("ddp", "gloo"): 2,
        ("zero", "gloo"): 1,
        ("single", "local"): 1,
        ("none", "local"): 2,
    }
    for (_, backend, _), row in rows.items():
        assert (row.status, sum(map(len, row.samples[0]))) == ("ok", 3)
        assert min(row.peak_bytes) > 10**8
        assert all((parts["transfer"] > 0) == (backend != "local") for parts in row.parts)


def test_the_old_flags_on_two_hosts(tmp_path):
    flags = """--model=mlp-small --num-iters=6 --batch-size=4 --num-workers=2 --strategy=simple
        --devices-per-worker=2 --grad-shard-bytes=100000 --all-reduce-alg=xring --stats-interval=3
        --warmup --emulate-hosts=2 --trace-file=trace.json"""
    run = gradwire("train", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "--warmup has no effect" in run.stderr
    assert (run.stderr.count("samples a second"), run.stderr.count(", loss ")) == (6, 2)
    closing = run.stdout.partition("\n\nFindings")[0].splitlines()[-2:]
    closing = [line.split(":")[0] for line in closing]
    assert closing == ["Median throughput", "Peak throughput"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    assert "rank 3, in the background" in lanes
    assert {"data", "compute", "bucket(0)", "optimizer"} <= {event["name"] for event in events}


def test_a_users_own_slow_loader_in_a_scaling_table_with_a_plan(tmp_path):
    (tmp_path / "own.py").write_text(SLOW_LOADERS)
    Plan(backend="tcp", algorithm="ring").save(tmp_path / "plan.json")
    flags = "--model own.py:very_late --num-workers 1,2 --plan plan.json --iters 2 --out a.json"
    run = gradwire("train", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "its own data, batch 5 per rank" in run.stdout
    assert "scaling" in run.stdout
    rows = _rows(tmp_path / "a.json")
    assert rows["allreduce", "tcp", 1].settings["algorithm"] == "ring"
    early, late = rows["allreduce", "tcp", 2].parts
    assert late["data"] >= 0.1
    assert early["waiting"] > max(late["waiting"], early["data"])


def test_replicas_that_drift_apart_fail_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'gradwire.launch.local.fork_server' in sys.orig_argv:\n"
        "    from gradwire.training.strategies.ps import ParameterServer\n"
        "    ParameterServer._gather_weights = lambda self: None\n"
        # The optimizer would notice first. The benchmark's own check also has to guard DDP.
        "    from gradwire.training.checks.replicas import ReplicaChecker\n"
        "    ReplicaChecker._compare_tensors = lambda *_: None\n"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = gradwire("train", "--model", "mlp-small", "--iters", 1, env=env)
    assert run.returncode == 1
    assert "FAILED ps (gradwire) at 814.1 kB: the replicas' weights differ" in run.stdout


def test_a_hub_model_with_an_unused_pooler_under_ddp_on_our_backend(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": 50}
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "max_position_embeddings": 16}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    flags = ["--model", f"hf:{tmp_path}", "--strategy", "ddp", "--backend", "gradwire"]
    run = gradwire("train", *flags, "--seq-len", 4, "--iters", 1, "--out", tmp_path / "a.json")
    assert run.returncode == 0, run.stderr
    assert "4 tokens a sample, batch" in run.stdout
    row = _rows(tmp_path / "a.json")["ddp", "gradwire", 2]
    assert (row.status, "find_unused_parameters" in row.ddp_options) == ("ok", True)


def test_gloo_stands_in_where_memory_cannot_be_shared(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from gradwire.system import linux\n"
        "def refuse(*_): raise PermissionError('not here')\nlinux.create_memfd = refuse\n"
    )
    flags = ["--model", "mlp-small", "--iters", 1, "--out", tmp_path / "a.json"]
    run = gradwire("train", *flags, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert run.returncode == 0, run.stderr
    assert "falls back to Gloo" in run.stderr
    assert [*_rows(tmp_path / "a.json")] == [("ps", "gloo", 2), ("none", "local", 2)]


def test_gradients_through_mpi_and_rays_object_store(tmp_path):
    flags = ["--model", "mlp-small", "--strategy", "ps,simple", "--backend", "mpi,ray"]
    run = gradwire("train", *flags, "--iters", 2, "--out", tmp_path / "a.json")
    assert run.returncode == 0, run.stderr
    assert [row.status for row in _rows(tmp_path / "a.json").values()] == ["ok"] * 5


def test_a_workload_in_bfloat16_with_accumulation_and_fsdp(tmp_path):
    # The model is tiny, since a processor without bfloat16 instructions multiplies it very slowly.
    flags = """--model mlp-small --batch-size 2 --dtype bfloat16 --accumulate 3
        --strategy ps,ddp,fsdp --iters 2 --out a.json"""
    run = gradwire("train", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "bfloat16, batch 2 per rank, 3 micro-batches a step" in run.stdout
    result = load_result(tmp_path / "a.json")
    rows = {key[0]: row for key, row in _rows(tmp_path / "a.json").items()}
    assert {row.status for row in rows.values()} == {"ok"}
    assert {row.bytes for row in rows.values()} == {2 * result.workload["parameters"]}
    assert "0.00 us" not in run.stdout  # the parts of fsdp's step are unknown, and not zero
    assert sum(rows["fsdp"].optimizer_bytes) / sum(rows["ddp"].optimizer_bytes) < 0.51
    assert throughput(rows["ddp"], 2) * mean_step(rows["ddp"]) == pytest.approx(2 * 2 * 3)
