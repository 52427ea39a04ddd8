"""Tests `gradwire allreduce --op`, which times the collectives other than all-reduce."""

from unittest import mock

import pytest
from made_up import command
from support import ROOT, gradwire

from gradwire import load_result
from gradwire.benchmarks.allreduce.other_ops import sample_other_op
from gradwire.benchmarks.allreduce.worker import Setup
from gradwire.comm.algorithms.traffic import least_crossing
from gradwire.harness.timing import get_comm
from gradwire.results.sections import OTHER_OPS
from gradwire.units import format_gigabytes

# nccl-tests' busbw / algbw for three ranks, from its PERFORMANCE.md and its sources.
BUS_FACTORS = dict.fromkeys(OTHER_OPS, 2 / 3) | dict.fromkeys(
    ("broadcast", "reduce", "sendrecv"), 1
)


def test_every_collective_is_timed_and_shown_beside_an_imported_log(tmp_path):
    ours, theirs, page = tmp_path / "ours.json", tmp_path / "theirs.json", tmp_path / "a.html"
    flags = ["--sizes", "1KiB,1MiB", "--ranks", 3, "--backend", "gradwire,gloo,mpi", "--iters", 2]
    run = gradwire("allreduce", "--op", ",".join(["all_reduce", *OTHER_OPS]), *flags, "--out", ours)
    assert run.returncode == 0, run.stderr
    rows = load_result(ours).measurements
    assert {row.status for row in rows} == {"ok"}
    for op, factor in BUS_FACTORS.items():
        sizes = (1024, 2**20) if factor == 1 else (1020, 2**20 - 4)
        timed = {(row.backend, row.bytes): row for row in rows if row.benchmark == op}
        assert {*timed} == {(name, n) for name in ("gradwire", "gloo", "mpi") for n in sizes}
        rate = sizes[1] / timed["gradwire", sizes[1]].seconds.median
        table = " ".join(
            run.stdout.partition(f"\n{op} of float32")[2].split("of float32")[0].split()
        )
        assert f"{format_gigabytes(rate)} {format_gigabytes(rate * factor)}" in table, op

    log = ROOT / "tests/logs/alltoall_1024_unnamed.log"
    assert command("import", log, "--ranks", 1024, "--out", theirs)[0] == 0
    assert command("report", ours, theirs, "--out", page)[0] == 0
    text = page.read_text()
    assert "alltoall of float32" in text
    assert "Imported alltoall" in text
    chart = text.rpartition("Alltoall: bandwidth against size")[0].rpartition("<svg")[2]
    chart += text.rpartition("Alltoall: bandwidth against size")[2].partition("</svg>")[0]
    assert "ours.json" in chart
    assert "theirs.json" in chart


def test_between_hosts_each_has_the_limit_of_the_busiest_link(tmp_path):
    flags = ["--sizes", "3MB", "--emulate-hosts", "2,1", "--link", "1gbit", "--backend", "gradwire"]
    out = tmp_path / "a.json"
    run = gradwire("allreduce", "--op", ",".join(OTHER_OPS), *flags, "--iters", 2, "--out", out)
    assert run.returncode == 0, run.stderr
    rows = {(row.benchmark, row.backend): row for row in load_result(out).measurements}
    megabytes = dict.fromkeys(OTHER_OPS, 3) | {"gather": 1, "scatter": 1}
    megabytes |= dict.fromkeys(("allgather", "reduce_scatter", "alltoall"), 2)
    for op, crossing in megabytes.items():
        assert least_crossing(op, [[0, 1], [2]]) == pytest.approx(crossing / 3)
        # Nothing outruns a shaped link, however the machine is doing.
        for name in ("gradwire", "limit"):
            assert rows[op, name].seconds.median > 0.8 * crossing / 125


def fault_when_skipped(rank, op):
    """Takes a sample, and then the same one with a backend that does nothing."""
    sizes = {"counts": (300,), "batch": 2, "arena": 640, "crowded": True}
    faults = []
    for spec in ("works", "does nothing"):  # a set-up of its own keeps it out of the cache
        setup = Setup(backend="gradwire", buffers="", dtype="int32", spec=spec, wire=None, **sizes)
        comm = get_comm(rank, "gradwire")
        with mock.patch.object(comm, "core", comm.core if spec == "works" else mock.Mock()):
            faults.append(sample_other_op(rank, setup, op, 0, 1).fault)
    return faults


@pytest.mark.parametrize("op", OTHER_OPS)
def test_a_call_that_is_skipped_fails_the_check(pools, op):
    right, skipped = zip(*pools(3).call(fault_when_skipped, op), strict=True)
    assert right == (None, None, None)
    assert any("should be" in fault for fault in filter(None, skipped))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--op alltoallv", "there is no collective 'alltoallv'; use allreduce, allgather"),
        ("--op gather --model mlp", "--model is only for all-reduce"),
        ("--op allreduce,reduce --algorithm ring", "--algorithm is only for all-reduce"),
        ("--op scatter --sizes 8 --ranks 3", "use --sizes of at least 12 bytes"),
    ],
)
def test_bad_flags_name_the_fix(flags, words):
    run = gradwire("allreduce", *flags.split())
    assert (run.returncode, words in " ".join(run.stderr.split())) == (2, True), run.stderr
