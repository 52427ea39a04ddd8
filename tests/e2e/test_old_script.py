"""A command line of all_reduce_benchmark.py, and the files that it asks for."""

import json

from support import gradwire

from gradwire import load_result


def test_the_old_flags_run(tmp_path):
    flags = """--model=resnet20 --data_name=cifar10 --device=cpu --num_gpus=3 --batch_size=64
        --variable_update=replicated --all_reduce_spec=pscpu:2k:pscpu#2:16k:xring --use_fp16
        --agg_small_grads_max_bytes=256 --agg_small_grads_max_group=2 --iters_per_step=2
        --num_batches=4 --num_warmup_batches=1 --display_every=2 --trace_file=trace.json
        --graph_file=graph.json --backend=gradwire --out=out.json"""
    run = gradwire("allreduce", *flags.split(), cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "--batch-size has no effect" in run.stderr
    assert run.stderr.count("limit (float16), step") == 2
    assert "2 calls" in run.stdout

    row, _limit = load_result(tmp_path / "out.json").measurements
    assert row.settings["model"] == "tfcnn:cifar10/resnet20"
    assert row.settings["algorithm"] == "ps#1:2048:ps#2:16384:ring"
    assert (row.ranks, row.calls_per_sample, sum(map(len, row.samples[0]))) == (3, 2, 4)
    assert 1e-4 < row.relative_error < 1e-3

    (operation,) = json.loads((tmp_path / "graph.json").read_text())["operations"]
    buckets = operation["buckets"]
    assert sum(bucket["bytes"] for bucket in buckets) == row.bytes
    assert {len(bucket["tensors"]) for bucket in buckets} == {1, 2}
    for bucket in buckets:
        count = sum(tensor["stop"] - tensor["start"] for tensor in bucket["tensors"])
        assert bucket["algorithms"] == [
            "ps#1" if count <= 2048 else "ps#2" if count <= 16384 else "ring"
        ]

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len({span["tid"] for span in spans}) == 3
    assert sum(span["args"]["bytes"] for span in spans) == 3 * 2 * row.bytes
    assert all(span["dur"] > 0 for span in spans)


def test_old_flags_stay_out_of_the_help():
    text = gradwire("allreduce", "--help").stdout
    assert "--algorithm" in text
    assert "repacking" not in text
