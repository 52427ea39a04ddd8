"""Tests logs that are tagged, pasted, unnamed or from a related tool, and oversized files."""

import json
import re
import sys

import pytest
from made_up import command
from test_import import EXPECTED, OSU, figures, imported, nccl, parsed
from test_log_verdicts import LOGS

from gradwire import UsageError


def rates(result):
    return [round(row.bytes / row.seconds.median / 1e9, 1) for row in result.measurements]


@pytest.mark.parametrize(
    "tag",
    [
        "[1,0]<stdout>:",
        "[prterun-node0-4242@1,0]<stdout>: ",
        "Thu Jan  2 03:04:05 2025[1,0]<stdout>:",
        "[0] ",
        "0: ",
    ],
)
def test_a_launchers_tags_inside_the_rows(tag):
    result = parsed((LOGS / "tagged_rows.log").read_text().replace("[1,0]<stdout>:", tag))
    assert rates(result) == [11.5] * 6
    assert (result.complete, result.workload["notes"]) == (True, [])


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"|": "│"},
        {"11.50": "**11.50**", "float": "`float`", "#wrong": "\\#wrong"},
        {"size": "Size (B)", "time": "Time (us)", "algbw": "AlgBw (GB/s)", "busbw": "BusBw (GB/s)"},
        {" | ": "|"},
        {"|": "\t"},
    ],
    ids=["plain", "box", "emphasis", "units", "tight", "tabs"],
)
def test_a_table_that_was_pasted_from_a_page(change):
    text = (LOGS / "markdown_table.log").read_text()
    for old, new in change.items():
        text = text.replace(old, new)
    result = parsed(text, 2, 2)
    assert (rates(result), result.complete) == ([11.5], True)
    assert "guessed" not in result.measurements[0].settings


def test_decimal_commas_are_named_as_the_cause(tmp_path):
    for log in (nccl().partition("# Out")[0], OSU):
        status, _, errors = imported(log.replace(".", ","), tmp_path, "--ranks", 4)
        assert (status, "If its numbers have commas" in errors) == (2, True)


def test_a_file_that_was_emptied_while_the_job_wrote_to_it():
    assert figures(parsed(b"\0" * 4096 + nccl().encode())) == EXPECTED


def test_all_to_all_on_many_ranks_is_told_from_send_and_receive():
    result = parsed((LOGS / "alltoall_1024_unnamed.log").read_bytes(), 1024, 128)
    assert {row.benchmark for row in result.measurements} == {"alltoall"}


@pytest.mark.parametrize("ranks", [2, 16, 1024])
@pytest.mark.parametrize(
    ("collective", "op", "root", "in_place"),
    [
        ("allreduce", "sum", -1, "0"),
        ("reduce_scatter", "sum", -1, "0"),
        ("allgather", "none", -1, "0"),
        ("alltoall", "none", -1, "N/A"),
        ("sendrecv", "sum", -1, "N/A"),
        ("broadcast", "none", 0, "0"),
        ("scatter", "none", 0, "0"),
        ("reduce", "sum", 0, "0"),
    ],
)
def test_each_unnamed_collective_is_recognised(collective, op, root, in_place, ranks):
    divided = collective in ("reduce_scatter", "allgather", "alltoall", "scatter")
    passes = 2 if collective == "allreduce" else divided
    busbw = 10 * (passes * (ranks - 1) / ranks or 1)
    group = f"107374.2 10.00 {busbw:.2f}"
    count = 2**28 // (ranks if divided else 1)
    log = (
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
        f"{2**30} {count} float {op} {root} {group} 0 {group} {in_place}"
    )
    assert parsed(log, ranks, 2).measurements[0].benchmark == collective


def test_rows_of_different_rank_counts_are_refused_and_the_counts_named():
    flags = ["--ranks", 16, "--hosts", 2]
    status, out, errors = command("import", LOGS / "mixed_rank_counts.log", *flags)
    assert (status, out) == (2, "")
    assert "busbw to algbw imply 8, 16, 24 and 32 ranks" in errors


def test_of_tables_of_different_rank_counts_only_that_of_the_given_ranks_is_imported():
    *header, eight, sixteen, more, _ = (LOGS / "mixed_rank_counts.log").read_text().splitlines()
    result = parsed("\n".join(f"{header[-2]}\n{row}" for row in (eight, sixteen, more)), 16, 2)
    assert rates(result) == [30.4, 30.4]
    assert re.findall(r"implies (\d+) ranks", " ".join(result.workload["notes"])) == ["8", "24"]


@pytest.mark.parametrize("name", ["alltoallv", "some_later"])
def test_a_test_that_is_not_known_is_left_out_by_name(name, tmp_path):
    result = parsed(nccl(name=name) + nccl())
    assert (figures(result), result.complete) == (EXPECTED, True)
    assert result.workload["notes"][0].startswith(f"Left out {name}_perf")
    status, _, errors = imported(nccl(name=name), tmp_path)
    assert (status, f"Left out {name}_perf" in errors) == (2, True)


@pytest.mark.parametrize(
    ("library", "backends"),
    [("NCCL-CUDA", ["nccl"]), ("RCCL-ROCM", ["rccl"]), ("NCCL", ["nccl"]), ("OpenSHMEM", [])],
)
def test_osu_tables_of_other_libraries_stay_apart_from_mpis(library, backends):
    mpi = "# OSU MPI Allreduce Latency Test v7.5\n# Size Avg Latency(us)\n4096 20.00\n"
    other = mpi.replace("MPI", library).replace("20.00", "50.00")
    found = [(row.backend, row.seconds.median) for row in parsed(mpi + other, 4).measurements]
    expected = [(backend, pytest.approx(50e-6)) for backend in backends]
    assert found == [("mpi", pytest.approx(20e-6)), *expected]


def rccl_records(name="AllReduce", busbw=18.75, **layout):
    layout = layout or {"nodes": 1, "ranks": 16, "ranksPerNode": 16, "gpusPerRank": 1}
    timing = {"time": 100000.0, "algBw": 10.0, "busBw": busbw, "wrong": "0"}
    row = {"numCycle": 0, "name": name, **layout, "size": 10**9, "type": "float", "redop": "sum"}
    return [row | {"inPlace": in_place} | timing for in_place in (0, 1)]


@pytest.mark.parametrize(
    ("records", "hosts", "expected"),
    [
        # Every unsplit run of some builds says that it had one node.
        (rccl_records(), None, ("allreduce", 16, 0)),
        (rccl_records(), 2, ("allreduce", 16, 2)),
        (rccl_records(nodes=2, ranks=2, ranksPerNode=1, gpusPerRank=8), None, ("allreduce", 16, 2)),
        (rccl_records("ReduceScatter", 8.75, gpus=8), None, ("reduce_scatter", 8, 1)),
        (rccl_records(busbw=10, nodes=8, ranks=16, ranksPerNode=2), 2, ("allreduce", 2, 2)),
    ],
)
def test_rccl_json_as_an_array_or_a_record_on_each_line(records, hosts, expected):
    array = json.dumps(records, indent=1)
    for text in (array, f"```json\n{array}\n```\n", "\n".join(map(json.dumps, records))):
        result = parsed(text, None, hosts)
        assert figures(result) == [(*expected, 10**9, pytest.approx(0.1))] * 2
        assert {row.backend for row in result.measurements} == {"rccl"}


def test_rccl_json_that_is_wrong_cut_short_or_of_other_ranks(tmp_path):
    text = json.dumps(rccl_records())
    status, out, _ = imported(text.replace('"0"', '"3"'), tmp_path)
    assert (status, "3 values were wrong" in out) == (1, True)
    assert "truncated" in imported(text[:-9], tmp_path)[2]
    assert "is not rccl-tests' JSON" in imported('[{"a": 1}]', tmp_path)[2]
    assert "has 16 ranks, not 8" in imported(text, tmp_path, "--ranks", 8)[2]


def count_calls_in_import(text, tmp_path):
    """Counts Python's function calls, which unlike the time do not depend on the machine."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        imported(text, tmp_path, "--ranks", 4, "--link", "1gbit")
    finally:
        sys.setprofile(None)
    return calls


def test_blank_lines_cost_no_work_each(tmp_path):
    for log in ("", nccl([8])):
        imported(log, tmp_path)  # so that the modules are loaded
        few, many = (
            count_calls_in_import("#" + " \n" * n + log + "#", tmp_path) for n in (1, 10**6)
        )
        assert many < few + 1000


GROWING = {
    "runs": lambda n: "".join(nccl([8], [f"a{i}", f"a{i}", "b", "b"]) for i in range(n)),
    "notes": lambda n: "".join(f"{OSU}# OSU MPI Other{i} Test\n" for i in range(n // 4)),
    "checks": lambda n: nccl(range(8, 8 + 8 * n)) + "# Out of bounds values : 1 FAILED\n" * 8 * n,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GROWING)
def test_the_work_grows_linearly_with_the_log(kind, tmp_path):
    imported(GROWING[kind](4), tmp_path, "--ranks", 4)
    few, many = (count_calls_in_import(GROWING[kind](n), tmp_path) for n in (6, 18))
    assert many < 3.6 * few


def test_a_log_of_too_many_lines_and_json_of_too_many_ranks_are_refused():
    with pytest.raises(UsageError, match="more than 1,000,000 lines"):
        parsed(nccl() + "a line\n" * 10**6)
    devices = [{"rank": 2**16 * n, "hostname": "a"} for n in range(100)]
    config = {"nthreads": 256, "ngpus": 256, "devices": devices}
    with pytest.raises(UsageError, match="more than 1,048,576 ranks"):
        parsed(json.dumps({"results": [], "config": config}))
