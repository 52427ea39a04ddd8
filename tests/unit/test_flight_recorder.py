"""Tests `import` on made-up flight-recorder dumps, in the shapes that NCCL's and Gloo's have."""

import json
import os
import pickle

import pytest
from made_traces import imported, named, refusal, write_json
from made_up import command

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3], "3": [0, 2], "4": [1, 3]}
STACK = [
    {"name": "all_reduce", "filename": "/env/site-packages/torch/distributed/c10d.py", "line": 9},
    {"name": "step", "filename": "/code/train.py", "line": 41},
]


def call(group, number, name="all_reduce", state="scheduled", size=10, backend="nccl"):
    return {
        "process_group": (group, f"mesh_{group}"),
        "collective_seq_id": number,
        "profiling_name": f"{backend}:{name}",
        "state": state if backend == "nccl" else "scheduled",
        "retired": state == "completed",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "frames": STACK,
    }


def done(group, number, name="all_reduce", **more):
    return call(group, number, name, "completed", **more)


def dump(rank, entries):
    groups = {name: {"ranks": str(ranks)} for name, ranks in GROUPS.items() if rank in ranks}
    is_gloo = any("gloo" in each["profiling_name"] for each in entries)
    # A rank's own number for a group differs from the other ranks' numbers for it.
    entries = [{**each, "pg_id": rank + int(each["process_group"][0])} for each in entries]
    return {
        "version": "2.10",
        "pg_config": {"": {"ranks": "[]"}} if is_gloo else groups,
        "entries": entries,
    }


def diagnose(folder, ranks, *flags, status=1):
    for rank, entries in ranks.items():
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump(rank, entries)))
    return imported(folder, folder, *flags, status=status)


def test_a_chain_of_waits_through_groups_leads_to_the_rank_that_stopped_calling(tmp_path):
    ranks = {
        0: [call("1", 5)],
        1: [done("1", 4), call("4", 8)],
        2: [call("3", 2)],
        3: [done("4", 7)],
    }
    result, out = diagnose(tmp_path, ranks)
    assert (named(result), result.job.source) == ([("hang", [3])], "flight-recorder")
    assert (
        "Rank 3 has stopped calling collectives, after allreduce of 10 x float at train.py:41"
        in out
    )
    assert (
        "rank 1: waits for rank 3 in allreduce of 10 x float at train.py:41 (call 8 of group 4, "
        "mesh_4)" in out
    )
    assert "rank 2: waits for rank 0" in out
    assert "/code/train.py:41 in step" in out
    assert command("report", tmp_path / ".result.json", "--out", tmp_path / "a.html")[0] == 0
    assert "The job waits for rank 3." in (tmp_path / "a.html").read_text()


def test_a_stopped_gpu_is_found_although_its_rank_kept_queueing(tmp_path):
    ranks = {rank: [done("0", 1), call("0", 2)] for rank in (0, 1, 3)}
    result, out = diagnose(tmp_path, ranks | {2: [call("0", 1), call("0", 2)]})
    assert named(result) == [("hang", [2])]
    assert "its GPU has stopped" in out


def test_a_gpu_that_has_not_begun_the_call_is_found(tmp_path):
    ranks = {
        rank: [call("0", 2, state="scheduled" if rank == 1 else "started")] for rank in range(4)
    }
    assert named(diagnose(tmp_path, ranks)[0]) == [("hang", [1])]


def test_a_send_waits_for_its_peer_who_is_numbered_within_the_group(tmp_path):
    ranks = {0: [call("0", 1)], 1: [call("4", 0, "send 0->1")], 2: [call("0", 1)], 3: []}
    result, out = diagnose(tmp_path, ranks)
    assert named(result) == [("hang", [3])]
    assert "rank 1: waits for rank 3 in send" in out


def test_a_missing_dump_is_the_cause_if_the_others_wait_for_it(tmp_path):
    result, out = diagnose(tmp_path, {rank: [call("0", 2)] for rank in range(3)})
    assert named(result) == [("hang", [3])]
    assert "Rank 3 has no dump" in out


def test_a_missing_dump_that_nobody_waits_for_is_only_noted(tmp_path):
    result, out = diagnose(tmp_path, {0: [call("1", 2)], 1: [done("1", 1)], 2: [call("3", 1)]})
    assert named(result) == [("hang", [1])]
    assert "There is no dump of rank 3." in out


@pytest.mark.parametrize("odd", [call("0", 2, "broadcast"), call("0", 2, size=11)])
def test_ranks_that_disagree_are_a_mismatch(tmp_path, odd):
    ranks = {rank: [done("0", 1), odd if rank == 2 else call("0", 2)] for rank in range(4)}
    assert named(diagnose(tmp_path, ranks)[0]) == [("mismatch", [2])]


def test_ranks_that_wait_for_each_other_are_a_mismatch_without_their_victims(tmp_path):
    crossed = {0: [call("1", 1)], 1: [call("4", 1)], 3: [call("4", 0, "recv 1<-0")]}
    assert named(diagnose(tmp_path, crossed | {2: [call("3", 1)]})[0]) == [("mismatch", [1, 3])]


def test_where_all_are_in_the_same_call_no_rank_is_blamed(tmp_path):
    result, out = diagnose(tmp_path, {rank: [call("0", 2)] for rank in range(4)})
    assert named(result) == [("hang", [])]
    assert "Check the network" in out


def test_a_healthy_job_with_coalesced_sends_has_nothing(tmp_path):
    batch = [call("0", 1, "send 0->1"), done("0", 1, "coalesced")]
    result, out = diagnose(tmp_path, {rank: [*batch, done("0", 2)] for rank in range(4)}, status=0)
    assert (result.findings, "Nothing found" in out) == ([], True)


def test_gloo_retires_a_call_that_timed_out(tmp_path):
    ranks = {
        r: [done("0", n, backend="gloo") for n in range(1, 3 if r == 1 else 4)] for r in range(3)
    }
    assert named(diagnose(tmp_path, ranks)[0]) == [("hang", [1])]


def test_gloo_does_not_say_how_many_ranks_there_are(tmp_path):
    ranks = {rank: [call("0", 1, backend="gloo")] for rank in range(2)}
    assert "give --ranks" in diagnose(tmp_path, ranks)[1]
    assert named(diagnose(tmp_path, ranks, "--ranks", 3)[0]) == [("hang", [2])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_gives_the_same_as_a_pickle(tmp_path, encoding):
    for rank in range(4):
        content = dump(rank, [done("0", 1)] + [call("0", 2)] * (rank != 2))
        content["pg_status"] = {"0": {"last_completed_collective": "1"}}
        (tmp_path / f"run7-{rank}.json").write_text(
            json.dumps(content, indent=1), encoding, newline="\r\n"
        )
    assert named(imported(tmp_path, tmp_path, status=1)[0]) == [("hang", [2])]


def test_reading_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "dump_0").write_bytes(pickle.dumps({"version": "2", "entries": [MakesAFolder()]}))
    assert "mkdir, which was not run" in refusal(tmp_path / "dump_0")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps(dump(0, [call("0", 1)]))[:-40],
        pickle.dumps([1, 2]),
        pickle.dumps({"version": "2", "entries": [{"profiling_name": 1}]}),
        json.dumps(dump(0, [call("0", 1)])).encode()[:-40],
        # These ask for 64 GB, and for a terabyte.
        b"\x80\2Nr\xff\xff\xff\xff.",
        b"\x80\4\x8e" + (2**40).to_bytes(8, "little"),
    ],
)
def test_a_bad_dump_is_refused_by_name(tmp_path, data):
    (tmp_path / "dump_0").write_bytes(data)
    assert "dump_0 is truncated, damaged or no flight-recorder dump" in refusal(tmp_path / "dump_0")


def test_a_dump_has_to_be_named_for_its_rank(tmp_path):
    files = [write_json(dump(0, []), tmp_path / name) for name in ("a_1", "b_1", "c")]
    assert "both named for rank 1" in refusal(*files[:2])
    assert "c does not show its rank" in refusal(*files[1:])
    assert "c does not show its rank" in refusal(files[2])


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_rank_that_skips_a_groups_first_call_is_named(tmp_path, backend):
    for rank in range(4):
        entries = [
            done("0", 1, backend=backend),
            call("2" if rank > 1 else "0", 2 - (rank > 1), backend=backend),
        ]
        content = dump(rank, entries[: 1 if rank == 2 else 2])
        content["pg_status"] = {str(rank): {"last_completed_collective": 1}}
        (tmp_path / f"rank{rank}").mkdir()
        (tmp_path / f"rank{rank}/trace.pkl").write_bytes(pickle.dumps(content))
    assert named(imported(tmp_path, tmp_path, status=1)[0]) == [("hang", [2])]
    assert "correct --ranks" in refusal(tmp_path, "--ranks", 2)


def test_a_call_that_nccl_retired_without_completing_it_has_timed_out(tmp_path):
    timed_out = call("1", 5) | {"retired": True}
    ranks = {0: [timed_out], 1: [done("1", 4)], 2: [], 3: []}
    assert named(diagnose(tmp_path, ranks)[0]) == [("hang", [1])]
    ranks = {0: [timed_out, done("1", 6)], 1: [done("1", 6)], 2: [], 3: []}
    assert named(diagnose(tmp_path, ranks, status=0)[0]) == []
