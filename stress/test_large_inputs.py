"""Imports traces, dumps and logs of ten times the usual size, in bounded memory."""

import os
import pickle
import subprocess

from made_traces import MadeUpJob, named
from support import COLD_GRADWIRE
from test_flight_recorder import call, done
from test_nccl_info import host_lines

from gradwire import load_result


def _import(folder, status=0):
    """Returns the result, and the command's peak memory in MiB."""
    out = folder.with_name("result.json")
    words = [COLD_GRADWIRE, "import", folder, "--out", out]
    process = subprocess.Popen(["timeout", "600", *words], stdout=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ending)
    assert process.returncode == status
    return load_result(out), usage.ru_maxrss / 1024


def test_the_traces_of_80_ranks(tmp_path):
    MadeUpJob(ranks=80, steps=10, layers=200, slower={57: 1.5}).write(tmp_path / "traces")
    result, memory = _import(tmp_path / "traces")
    assert (named(result)[0], len(result.job.ranks), memory < 1000) == (
        ("straggler", [57]),
        80,
        True,
    )


def test_the_full_dumps_of_1280_ranks(tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    finished, groups = [done("0", n) for n in range(1, 2000)], {"0": {"ranks": str([*range(1280)])}}
    for rank in range(1280):
        entries = finished + [call("0", 2000)] * (rank != 777)
        dump = {"version": "2.10", "pg_config": groups, "entries": entries}
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump))
    result, memory = _import(folder, status=1)
    assert (named(result), memory < 1000) == ([("hang", [777])], True)


def test_a_log_of_five_million_lines(tmp_path):
    with (log := tmp_path / "job.log").open("w") as file:
        file.write("\n".join(host_lines(0) + host_lines(1)) + "\n")
        traffic = "node0:100:200 [0] NCCL INFO AllReduce: opCount 1 count 1024 datatype 7 op 0\n"
        for _ in range(500):
            file.write((traffic + "step 1: loss 0.5\n") * 5000)
        file.write("\n".join(host_lines(2, network="Socket")) + "\n")
    result, memory = _import(log)
    assert ("slow-link" in {each.id for each in result.findings}, memory < 1000) == (True, True)
