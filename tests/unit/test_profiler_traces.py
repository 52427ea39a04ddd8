"""Tests `import` on profiler traces of a made-up GPU job, whose true times are known."""

import gzip
import io
import json
import re
import subprocess
import tarfile
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_traces import MadeUpJob, imported, named, refusal, write_json
from made_up import command
from warm import REAL

from gradwire.importers import sources
from gradwire.importers.profiler.intervals import Intervals
from gradwire.tracing.findings.communication import exposed_communication

# A step has 16 ms forward and 32 ms backward. Of two all-reduces of 5 ms, only the last is exposed.
HEALTHY = MadeUpJob()


def without(trace, unwanted):
    return {**trace, "traceEvents": [each for each in trace["traceEvents"] if not unwanted(each)]}


def import_traces(folder, *traces, flags=()):
    files = [write_json(each, folder / f"{n}.json") for n, each in enumerate(traces)]
    return imported(folder, *files, *flags)


def test_a_healthy_job_has_its_true_parts_totals_and_bandwidth(tmp_path):
    result, out = imported(tmp_path, HEALTHY.write(tmp_path / "traces"))
    job = result.job
    assert (job.source, job.world_size, job.steps, result.findings) == ("profiler", 2, 4, [])
    assert "Nothing found" in out
    parts = {"data": 5e-4, "compute": 0.048, "transfer": 0.005, "waiting": 0, "optimizer": 0.001}
    totals = {
        "span": 0.2175,
        "compute": 0.196,
        "communication": 0.04,
        "overlap": 0.02,
        "idle": 0.0015,
    }
    for rank in job.ranks:
        assert rank.breakdown == pytest.approx({**parts, "other": 0}, abs=5e-5)
        assert rank.step_seconds == pytest.approx(0.0545, abs=5e-5)
        assert rank.device == pytest.approx(totals, abs=5e-5)
    (calls,) = job.collectives
    assert (calls.op, calls.role, calls.site, calls.group_size) == (
        "allreduce",
        "ddp",
        "backward()",
        2,
    )
    assert (calls.calls_per_step, calls.bytes_per_step) == (2, 40e6)
    assert "40.0 MB 5.00 ms 10.0 ms 4.00" in out


def test_steps_are_the_gpus_own_when_the_host_runs_ahead(tmp_path):
    job = imported(tmp_path, MadeUpJob(synchronises=False).write(tmp_path / "traces"))[0].job
    assert job.step_seconds == pytest.approx(0.054, abs=2e-4)
    # Only the first batch is loaded while the GPU has nothing to do.
    assert job.mean_part("data") == pytest.approx(5e-4 / 4, abs=1e-5)
    assert job.mean_part("transfer") == pytest.approx(0.005, abs=1e-5)


@pytest.mark.parametrize("has_hook", [False, True])
def test_buckets_that_queue_up_are_exposed_transfer_also_with_a_hook(tmp_path, has_hook):
    """The first of 8 buckets is ready 4 ms into a backward pass of 32 ms, and each takes 10 ms."""
    job = MadeUpJob(buckets=8, transfer=10_000, has_hook=has_hook)
    result, _ = imported(tmp_path, job.write(tmp_path / "traces"))
    parts = [result.job.mean_part(part) for part in ("compute", "transfer")]
    assert parts == pytest.approx([0.048, 0.052], abs=1e-4)
    assert named(result) == [("exposed-communication", [])]


def test_a_wait_for_another_collective_is_not_charged_to_the_bucket_that_runs_meanwhile(tmp_path):
    traces = [HEALTHY.trace(rank) for rank in (0, 1)]
    for trace in traces:
        kernels = [each for each in trace["traceEvents"] if each["cat"] == "kernel"]
        for bucket, layer in pairwise(kernels):
            if "AllReduce" in bucket["name"] and layer["dur"] == 4000:
                layer.update(name="ncclDevKernel_AllGather", tid=30, ts=layer["ts"] + 5, dur=3995)
    job = import_traces(tmp_path, *traces)[0].job
    exposed = {each.role: each.transfer_seconds for each in job.collectives}
    assert exposed == pytest.approx({"model": 0.004, "ddp": 0.005}, abs=1e-4)


@pytest.mark.parametrize("dtype", ["Float", "BFloat16"])
def test_the_16_bit_hook_is_advised_only_for_wider_gradients(tmp_path, dtype):
    traces = [MadeUpJob(transfer=20_000).trace(rank) for rank in (0, 1)]
    for event in (each for trace in traces for each in trace["traceEvents"]):
        if "dtype" in event.get("args", {}):
            event["args"]["dtype"] = dtype
    (found,) = import_traces(tmp_path, *traces)[0].findings
    assert ("bf16_compress_hook" in found.fix) == (dtype == "Float")
    assert "unless" not in found.fix


def test_the_advice_of_the_16_bit_hook_has_a_condition_if_the_width_is_unknown(tmp_path):
    result, _ = imported(tmp_path, MadeUpJob(transfer=20_000).write(tmp_path / "traces"))
    result.job.replay = []
    (found,) = exposed_communication(result.job)
    assert "bf16_compress_hook (unless gradients have 16 bits already)" in found.fix


def test_a_slow_gpu_is_named_and_the_network_is_not_blamed(tmp_path):
    result, out = imported(tmp_path, MadeUpJob(ranks=4, slower={2: 1.5}).write(tmp_path / "traces"))
    assert named(result) == [("straggler", [2])]
    assert result.findings[0].seconds == pytest.approx(0.024, abs=1e-4)
    assert "its forward and backward passes" in out
    assert "1.44x as fast with no straggler" in out
    first = result.job.ranks[0]
    assert (first.breakdown["waiting"], first.breakdown["transfer"]) == pytest.approx(
        (0.024, 0.005), abs=1e-4
    )
    assert first.communication_seconds - first.communication_waiting_seconds == pytest.approx(
        0.01, abs=1e-4
    )


def test_one_step_blames_no_rank_but_shows_the_waiting(tmp_path):
    result, out = imported(tmp_path, MadeUpJob(steps=1, slower={1: 4}).write(tmp_path / "traces"))
    assert named(result) == [("inconclusive", [])]
    assert "94% of rank 0's communication is waiting" in out


@pytest.mark.parametrize(
    ("link", "share", "slow"), [("10gbit", "80%", False), ("100gbit", "8%", True)]
)
def test_bandwidth_is_judged_by_the_link(tmp_path, link, share, slow):
    traces = MadeUpJob(transfer=20_000).write(tmp_path / "traces")
    result, out = imported(tmp_path, traces, "--link", link, "--hosts", 2)
    assert f"1.00 {share}" in out
    assert (("slow-link", []) in named(result)) == slow
    assert "give --hosts to judge by --link" in imported(tmp_path, traces, "--link", link)[1]


def test_with_ranks_missing_the_transfer_is_an_upper_bound_and_no_link_is_blamed(tmp_path):
    job = MadeUpJob(ranks=16, slower={5: 2})
    result, out = import_traces(tmp_path, job.trace(0), job.trace(3), flags=["--link", "8x400gbit"])
    assert named(result) == [("exposed-communication", [])]
    assert (result.job.world_size, [each.rank for each in result.job.ranks]) == (16, [0, 3])
    for words in ("upper bound", "only ranks 0,3", "may be waiting for the ranks that are missing"):
        assert words in out


def test_a_gpu_that_waits_for_its_host_is_named(tmp_path):
    job = MadeUpJob(ranks=1, forward=100, transfer=10, launch=2000)
    assert named(import_traces(tmp_path, job.trace(0))[0]) == [("idle-gpu", [])]


def test_work_that_was_launched_before_the_trace_is_not_counted(tmp_path):
    trace = HEALTHY.trace(0)
    kernel = next(each for each in trace["traceEvents"] if each["cat"] == "kernel")
    expected = import_traces(tmp_path, trace)[0].job.ranks[0].device
    trace["traceEvents"].append({**kernel, "ts": kernel["ts"] - 9000, "args": {"correlation": 1}})
    assert import_traces(tmp_path, trace)[0].job.ranks[0].device == pytest.approx(expected)


def as_torch_1_12(trace):
    names = {"kernel": "Kernel", "cuda_runtime": "Runtime", "user_annotation": "cpu_op"}
    trace = without(trace, lambda each: each["name"] in ("c10d::allreduce_", "record_param_comms"))
    for each in trace["traceEvents"]:
        each["tid"] = f"stream {each['tid']}" if each["cat"] == "kernel" else each["tid"]
        each["cat"] = names.get(each["cat"], each["cat"])
        each["args"] = {
            k: v for k, v in each.get("args", {}).items() if k.startswith(("corr", "Input"))
        }
    return json.dumps(trace).encode()


FORMS = {
    "torch 1.12": as_torch_1_12,
    "ROCm": lambda t: (
        json.dumps(t)
        .replace("ncclDevKernel_AllReduce", "rccl_main")
        .replace("cudaL", "hipL")
        .encode()
    ),
    "gzipped": lambda t: gzip.compress(json.dumps(t).encode()),
    "events first": lambda t: json.dumps(dict(reversed(t.items())), indent=1).encode(),
    "sorted and compact": lambda t: json.dumps(t, sort_keys=True, separators=(",", ":")).encode(),
    "shuffled": lambda t: json.dumps({**t, "traceEvents": t["traceEvents"][::-1]}).encode(),
    "Windows": lambda t: json.dumps(t, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "counts with a point": lambda t: json.dumps(
        json.loads(json.dumps(t), parse_int=float)
    ).encode(),
    "UTF-16": lambda t: json.dumps(t).encode("utf-16"),
    "a stray byte": lambda t: json.dumps(t).encode().replace(b"ampere", b"amp\xff\x01re"),
    "values that are not JSON": lambda t: (
        json.dumps(t).replace('"queued": 0', '"a": inf, "b": ').encode()
    ),
    "gaps inside events": lambda t: (
        json.dumps(t).replace('"queued": 0', '"a": [{}, {}], "b": "}, {"').encode()
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_trace_gives_the_same_job(tmp_path, monkeypatch, form):
    expected = import_traces(tmp_path, HEALTHY.trace(0))[0].job
    # The file is then read in many pieces, which end at any place in an event.
    monkeypatch.setattr(sources, "_CHUNK_BYTES", 1237)
    (tmp_path / "trace").write_bytes(FORMS[form](HEALTHY.trace(0)))
    job = imported(tmp_path, tmp_path / "trace")[0].job
    assert job.ranks[0].breakdown == pytest.approx(expected.ranks[0].breakdown, abs=1e-6)
    assert job.ranks[0].device == pytest.approx(expected.ranks[0].device, abs=1e-6)
    assert [(c.op, c.role, c.bytes_per_step) for c in job.collectives] == [
        ("allreduce", "ddp", 40e6)
    ]


def archive_of(files, mode="w:gz"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_an_archive_is_read_in_place_and_other_files_are_left_out(tmp_path, mode):
    files = {
        "../a/0.json": json.dumps(HEALTHY.trace(0)).encode(),
        "a/._0.json": b"\0\5\x16\7",
        "a/1.json.gz": gzip.compress(json.dumps(HEALTHY.trace(1)).encode()),
        "a/README": b"the traces",
    }
    (tmp_path / "a.tar").write_bytes(archive_of(files, mode))
    result, out = imported(tmp_path, tmp_path / "a.tar")
    assert result.job.ranks == imported(tmp_path, HEALTHY.write(tmp_path / "b"))[0].job.ranks
    assert "Left out 1 file of another kind, such as README." in out


def test_a_ranks_traces_of_several_cycles_are_joined(tmp_path):
    later = json.loads(json.dumps(HEALTHY.trace(0)).replace("ProfilerStep#1", "ProfilerStep#5"))
    job = import_traces(tmp_path, HEALTHY.trace(0), later)[0].job
    assert (job.steps, job.ranks[0].device["compute"]) == (8, pytest.approx(2 * 0.196))


def test_without_step_marks_the_optimizer_ends_a_step(tmp_path):
    traces = (without(HEALTHY.trace(r), lambda e: "ProfilerStep" in e["name"]) for r in (0, 1))
    result, out = import_traces(tmp_path, *traces)
    assert (result.job.steps, result.job.step_seconds) == (4, pytest.approx(0.0545, abs=1e-4))
    assert "call prof.step()" in out


def test_without_sizes_there_is_no_bandwidth_and_no_finding_that_needs_them(tmp_path):
    traces = [HEALTHY.trace(rank) for rank in (0, 1)]
    for event in (*traces[0]["traceEvents"], *traces[1]["traceEvents"]):
        event["args"] = {"correlation": event.get("args", {}).get("correlation")}
    result, out = import_traces(tmp_path, *traces)
    assert (result.findings, result.job.mean_part("transfer")) == (
        [],
        pytest.approx(0.005, abs=1e-5),
    )
    assert "record_shapes=True" in out
    assert "record_shapes=True" in command("predict", "--from", tmp_path / ".result.json")[2]


def test_without_the_gpus_events_no_launch_time_is_judged(tmp_path):
    trace = without(HEALTHY.trace(0), lambda each: each["cat"] in ("kernel", "cuda_runtime"))
    result, out = import_traces(tmp_path, trace)
    assert (named(result), result.job.ranks[0].device) == ([("inconclusive", [])], None)
    assert result.job.collectives[0].bytes_per_step == 40e6
    assert "ProfilerActivity.CUDA" in out


def test_an_unknown_rank_is_noted(tmp_path):
    trace = {"traceEvents": HEALTHY.trace(1)["traceEvents"]}
    assert "The rank is unknown, so 0.json is shown as rank 0" in import_traces(tmp_path, trace)[1]
    result, _ = imported(tmp_path, write_json(trace, tmp_path / "rank-3.json"))
    assert [each.rank for each in result.job.ranks] == [3]


def test_imported_jobs_are_reported_and_compared(tmp_path):
    for name, job in (("old", HEALTHY), ("new", MadeUpJob(transfer=15_000))):
        assert (
            command("import", job.write(tmp_path / name), "--out", tmp_path / f"{name}.json")[0]
            == 0
        )
    _, out, _ = command("compare", tmp_path / "old.json", tmp_path / "new.json")
    assert "The part that grew most is transfer." in out
    assert command("report", tmp_path / "new.json", "--out", tmp_path / "a.md")[0] == 0
    assert "Communication that does not overlap" in (tmp_path / "a.md").read_text()


WHOLE = json.dumps(HEALTHY.trace(0)).encode()
TAR = archive_of({"a.json": WHOLE, "b.json": json.dumps(HEALTHY.trace(1)).encode()}, "w")
BAD_FILES = {
    "cut": (WHOLE[:50_000], "truncated"),
    "cut between events": (WHOLE[: WHOLE.rindex(b"}, {") + 1], "truncated"),
    "cut gzip": (gzip.compress(WHOLE)[:-900], "truncated"),
    "cut tar": (TAR[:100_000], "truncated"),
    "tar cut between files": (TAR[: TAR.index(b"b.json") + 100], "truncated"),
    "damaged": (WHOLE[:5000] + b'"' + WHOLE[5000:], "damaged"),
    "execution trace": (b'{"schema": "1.1.0-chakra.0.0.4", "nodes": []}', "is an execution trace"),
    "Chrome's own": (
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}',
        "none of torch",
    ),
    "wrong types": (b'{"traceEvents": [{"ts": []}]}', "not a trace of torch.profiler"),
    "deep": (b'{"traceEvents": [{"a":' + b"[" * 10**6, "damaged"),
    "zip": (b"PK\3\4" + bytes(100), "packed with zip"),
    "impossible rank": (
        WHOLE.replace(b'"rank": 0', b'"rank": 2'),
        "rank 2 cannot be in a job of 2",
    ),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_by_name(tmp_path, name):
    data, cause = BAD_FILES[name]
    (tmp_path / "bad.json").write_bytes(data)
    message = refusal(tmp_path / "bad.json")
    assert "bad.json" in message
    assert cause in message


def test_traces_of_different_runs_are_refused(tmp_path):
    first, copy = (write_json(HEALTHY.trace(0), tmp_path / name) for name in "ab")
    assert "both have step 10 of rank 0" in refusal(first, copy)
    assert "a job of 2 ranks" in refusal(first, write_json(MadeUpJob(ranks=4).trace(1), copy))


CAPPED = """
import resource, sys
from gradwire.importers.files import import_files
import gradwire.cli.reports, psutil
from gradwire.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 400 * 2**20, -1))
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("filler", [b" ", b"[", b"{},", b'{"cat":"cpu_op","ts":1,"dur":1},'])
def test_a_decompression_bomb_is_refused_in_little_memory(tmp_path, filler):
    piece = gzip.compress(filler * (2**24 // len(filler)))
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + piece * 256)
    words = [REAL / "python", "-c", CAPPED, "import", tmp_path / "bomb.gz"]
    run = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert (run.returncode, "bomb.gz" in run.stderr, "Traceback" in run.stderr) == (2, True, False)


@pytest.mark.slow
def test_a_trace_is_read_without_torch(tmp_path):
    words = [REAL / "python", "-c", CAPPED, "import", HEALTHY.write(tmp_path)]
    run = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert (run.returncode, run.stderr) == (0, "")


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


@given(SPANS, SPANS, st.integers(0, 30), st.integers(0, 30))
def test_intervals_behave_as_sets(first, second, start, end):
    def points(spans):
        return {point for a, b in spans for point in range(int(a), int(b))}

    a, b = (Intervals.of([s for s, _ in spans], [e for _, e in spans]) for spans in (first, second))
    assert points(a | b) == points(first) | points(second)
    assert points(a - b) == points(first) - points(second)
    assert a.within(start, end).length == len(points(first) & points([(start, end)]))


def gloo_trace(rank, calls, subgroups=False):
    """Returns four steps of 100 ms on a CPU. Each call is in the backward pass, and blocks."""
    events = []
    for step in range(4):

        def add(name, start, end, tid=1, step=step, **args):
            times = {"ts": 1e3 * (100 * step + start), "dur": 1e3 * (end - start)}
            events.append(
                {"ph": "X", "cat": "cpu_op", "name": name, "tid": tid, **times, "args": args}
            )

        add(f"ProfilerStep#{5 + step}", 0, 100)
        add("autograd::engine::evaluate_function: Hook", 0, 100)
        add("aten::mm", 1, calls[0][0] - 1)
        for start, end, count in calls:
            add("c10d::allreduce_", start, start + 0.1)
            add(
                "gloo:all_reduce",
                start + 0.2,
                end,
                2,
                **{"Input Dims": [[count]], "Input type": ["float"]},
            )
    groups = [{"pg_size": size} for size in (3, 2)[: 1 + subgroups]]
    return {
        "distributedInfo": {"rank": rank, "world_size": 3, "pg_config": groups},
        "traceEvents": events,
    }


def test_on_cpus_a_wait_inside_an_operator_is_no_compute(tmp_path):
    traces = (gloo_trace(rank, [(90 if rank == 1 else 30, 95, 10)]) for rank in range(3))
    result, _ = import_traces(tmp_path, *traces)
    assert named(result) == [("straggler", [1])]
    assert result.job.ranks[0].breakdown["waiting"] == pytest.approx(0.06, abs=1e-4)


def test_no_rank_is_blamed_where_the_calls_of_unnamed_groups_cannot_be_matched(tmp_path):
    calls = [[(10, 95, 10)], [(10, 90, 10), (91, 95, 10)], [(85, 90, 10)]]
    result, _ = import_traces(tmp_path, *(gloo_trace(r, calls[r], True) for r in range(3)))
    assert named(result) == [("inconclusive", [])]


def test_a_folder_may_hold_other_files_and_none_of_them_is_replaced(tmp_path):
    HEALTHY.write(tmp_path)
    write_json({"schemaVersion": 2, "entries": 100}, tmp_path / "config.json")
    assert "would replace" in refusal(tmp_path, "--out", tmp_path / "rank0.pt.trace.json")
    for _ in range(2):
        assert command("import", tmp_path, "--out", tmp_path / "job.json")[0] == 0


def test_one_very_long_step_does_not_make_the_last_look_empty(tmp_path):
    marks = [(0, 100_000), (100_000, 1000), (101_000, 1000), (102_000, 1000), (103_000, 20)]
    common = {"ph": "X", "cat": "user_annotation", "pid": 1, "tid": 1}
    events = [
        common | {"name": f"ProfilerStep#{number}", "ts": start, "dur": length}
        for number, (start, length) in enumerate(marks)
    ]
    events += [common | {"cat": "cpu_op", "name": "aten::mm", "ts": t, "dur": 9} for t, _ in marks]
    trace = write_json({"schemaVersion": 1, "traceEvents": events}, tmp_path / "a.json")
    assert imported(tmp_path, trace)[0].job.steps == 4


NUMBERS = "\n".join(str(n**3) for n in range(30_000)).encode()
UNRELATED_FILES = {
    "short text": gzip.compress(NUMBERS[:5000])[:-20],
    "long text": gzip.compress(NUMBERS)[:-20],
    "binary": gzip.compress(b"\1\0" + NUMBERS[:5000])[:-20],
    "only a header": gzip.compress(NUMBERS)[:10],
    "wrong checksum": gzip.compress(NUMBERS[:5000])[:-8] + bytes(8),
    "archive": archive_of({"a.txt": NUMBERS, "b.txt": NUMBERS})[:-2000],
}


@pytest.mark.parametrize("name", UNRELATED_FILES)
def test_a_damaged_file_of_another_kind_in_a_folder_is_left_out(tmp_path, name):
    folder = HEALTHY.write(tmp_path / "traces")
    (folder / "samples.gz").write_bytes(UNRELATED_FILES[name])
    result, out = imported(tmp_path, folder)
    assert len(result.job.ranks) == 2
    assert out.count("samples.gz") == 1
    assert "samples.gz" in refusal(folder / "samples.gz")


NCCL_LINE = b"node0:1:1 [0] NCCL INFO Using network IB\n"
NEEDED_FILES = {
    "short trace": gzip.compress(WHOLE[:5000])[:-20],
    "long trace": gzip.compress(WHOLE)[:-20],
    "dump": gzip.compress(b'{"version": "2.10", "pg_config": {}, "x": "' + NUMBERS)[:-20],
    "short log": gzip.compress(NCCL_LINE + NUMBERS[:5000])[:-20],
    "long log": gzip.compress(NCCL_LINE + NUMBERS)[:-20],
    "archive": archive_of({"0.json": WHOLE, "b.txt": NUMBERS})[:-2000],
}


@pytest.mark.parametrize("name", NEEDED_FILES)
def test_a_truncated_trace_dump_or_log_in_a_folder_is_refused(tmp_path, name):
    folder = HEALTHY.write(tmp_path / "traces")
    (folder / "cut.gz").write_bytes(NEEDED_FILES[name])
    message = refusal(folder)
    assert "cut.gz" in message
    assert "is truncated or damaged" in message


def test_a_folder_with_only_a_damaged_file_names_it(tmp_path):
    (tmp_path / "rank0.json.gz").write_bytes(gzip.compress(WHOLE)[:10])
    assert "rank0.json.gz is truncated or damaged" in refusal(tmp_path)


def test_a_scatter_counts_one_ranks_share(tmp_path):
    # NCCL's backend records the root's whole input, on every rank.
    texts = (json.dumps(HEALTHY.trace(rank)) for rank in (0, 1))
    traces = (json.loads(re.sub("all_?reduce", "scatter", text)) for text in texts)
    (calls,) = import_traces(tmp_path, *traces)[0].job.collectives
    assert (calls.op, calls.bytes_per_step) == ("scatter", 40e6 / 2)
