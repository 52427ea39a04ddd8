"""Tests logs of runs that crashed, hung or were cut short, and healthy logs that resemble them."""

import json

import pytest
from made_up import command
from test_import import JSON, OSU, SIZES, imported, nccl, parsed, prefixed
from test_log_verdicts import LOGS

from gradwire import load_result

CRASHES = [
    "node1: Test CUDA failure common.cu:941 'out of memory'",
    " .. node1 pid 7: Test failure common.cu:590",
    "node1: Test timeout (30s) common.cu:345",
    "[node1:101:0:101] Caught signal 7 (Bus error: nonexistent physical address)",
    "mpirun noticed that process rank 1 with PID 0 on node b exited on signal 9 (Killed).",
    "prterun noticed that process rank 1 with PID 0 on node b exited on",
    "[1700000000.1] [b:1:0] ib_mlx5_log.c:171  UCX  FATAL Transport retry count exceeded",
    "zsh: segmentation fault  ./osu_allreduce",
    "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD",
    "[b:12] *** An error occurred in MPI_Allreduce",
    "prterun detected that one or more processes exited with non-zero status,",
    "ORTE has lost communication with a remote daemon.",
    "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "Abort(1) on node 2: Fatal error in PMPI_Allreduce: Other MPI error",
    "x1000: rank 3 died from signal 15",
    "srun: error: node1: tasks 8-15: Exited with exit code 3",
    "srun: error: node1: task 1: Out Of Memory",
    "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.",
    "=>> PBS: job killed: walltime 620 exceeded limit 600",
    "Memory access fault by GPU node-2 on address 0x7f00.",
    "command terminated with exit code 137",
    "run.sh: line 3:  4242 Killed                  ./build/all_reduce_perf -e 8G",
    "Aborted (core dumped)",
    "Killed",
    "Terminated",
    "^C",
]
HARMLESS = [
    "a:70:70 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]",
    "a:70:70 [0] NCCL INFO comm 0x1 rank 0 nranks 4 cudaDev 0 busId 7000 - Abort COMPLETE",
    "a:70:70 [0] NCCL INFO NCCL_IB_TIMEOUT set by environment to 22.",
    "srun: error: ioctl(TIOCGWINSZ): Inappropriate ioctl for device",
    "srun: job 7 queued and waiting for resources",
    "srun: Force Terminated job 7",
    "+ timeout 600 mpirun --mca orte_abort_on_non_zero_status 1 ./all_reduce_perf",
    "worker-1 exited with code 0",
    "      State:          Terminated",
    "Press ^C to stop following the log.",
]
WHOLE = nccl(rate=15e9).replace("maxBytes 64", f"maxBytes {SIZES[-1]}")
ROWS = WHOLE.partition("# Out of bounds")[0]
OSU_TABLE = OSU.partition("# OSU MPI Band")[0]


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("nccl_segfault", [], "exited on signal 11 (Segmentation fault)"),
        ("osu_segfault", ["--ranks", 4, "--hosts", 2], "Caught signal 11"),
    ],
)
def test_a_crashed_run_is_incomplete_and_gets_no_verdict(name, flags, said, tmp_path):
    file = tmp_path / "a.json"
    flags = [*flags, "--link", "100gbit", "--out", file]
    status, out, _ = command("import", LOGS / f"{name}.log", *flags)
    assert (status, load_result(file).complete) == (1, False)
    assert said in out.partition("- Incomplete: ")[2]
    assert ("cannot be judged: the run is incomplete" in out, "normal" in out) == (True, False)


def test_the_rows_of_a_crashed_run_are_compared_with_those_of_a_whole_one(tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    command("import", LOGS / "tagged_rows.log", "--out", old)
    command("import", LOGS / "nccl_segfault.log", "--out", new)
    status, out, _ = command("compare", old, new, "--fail-slower", "10%")
    assert status == 1
    assert "Missing from the new file: allreduce of 1 GiB" in out
    assert "Missing from the new file: allreduce of 256 MiB" not in out


def test_a_second_run_that_hung_is_named_and_the_first_keeps_its_verdict():
    status, out, _ = command("import", LOGS / "second_run_hung.log", "--link", "100gbit")
    assert status == 1
    assert "Incomplete: sendrecv_perf started and never printed a row" in out
    assert "That is normal: 92%" in out


@pytest.mark.parametrize("line", CRASHES)
def test_each_way_to_report_a_crash(line):
    for log in (ROWS, WHOLE, OSU_TABLE):
        result = parsed(f"{log}{line}\n", 4)
        assert not result.complete
        assert " ".join(line.split())[:30] in result.workload["failures"][0]
        assert all(row.settings["unfinished"] for row in result.measurements)


@pytest.mark.parametrize("line", HARMLESS)
def test_what_healthy_runs_print_is_no_crash(line):
    for log in (WHOLE, ROWS, OSU_TABLE):
        assert parsed(f"{line}\n{log}{line}\n", 4).complete


def test_only_the_run_that_crashed_loses_its_verdict():
    crashed = f"{ROWS}Segmentation fault\n./all_gather_perf(+0x1234)[0x5555]\n"
    for log, expected in [
        (crashed + WHOLE, {("nccl", True), ("nccl", False)}),
        (OSU_TABLE + crashed, {("mpi", False), ("nccl", True)}),
        (f"{WHOLE}{OSU_TABLE}Bus error\n", {("nccl", False), ("mpi", True)}),
    ]:
        rows = parsed(log, 4).measurements
        assert {(row.backend, "unfinished" in row.settings) for row in rows} == expected


def test_a_log_that_lacks_its_last_rows_is_incomplete_wherever_it_is_cut():
    last_row = ROWS.rindex(str(SIZES[-1]))
    for end in range(ROWS.index("# Using"), last_row + 60, 7):
        assert not parsed(ROWS[:end]).complete, end
    said = parsed(ROWS[:last_row]).workload["failures"][0]
    assert said.startswith("all_reduce_perf stops after 4 GiB, in a sweep up to 8 GiB")


def test_a_run_that_hung_in_its_first_call():
    (said,) = parsed(ROWS[: ROWS.index("sum -1") + 6]).workload["failures"]
    assert said.startswith("all_reduce_perf stops in the middle of its row for 1 KiB")


def test_a_paste_without_the_closing_lines_and_a_sweep_that_memory_shortened_are_complete():
    assert parsed(ROWS).complete
    shorter = ROWS[: ROWS.rindex(str(SIZES[-1]))]
    reduced = "# Reducing maxBytes to 5000000000 due to memory limitation\n# Using"
    assert parsed(shorter.replace("# Using", reduced)).complete


@pytest.mark.parametrize("stop", ["# nThread", "# Using", "#          out"])
def test_a_run_that_hung_before_its_header_is_seen_before_and_after_a_good_one(stop):
    hung = nccl(name="broadcast").partition(stop)[0]
    for log in (hung + WHOLE, WHOLE + hung):
        result = parsed(log)
        assert {(row.benchmark, row.ranks) for row in result.measurements} == {("allreduce", 4)}
        (said,) = result.workload["failures"]
        assert said.startswith("broadcast_perf started and never printed a row")


def test_a_hang_is_seen_after_a_run_whose_first_lines_were_not_pasted():
    hung = nccl([], name="broadcast").partition("# Out")[0]
    assert not parsed(WHOLE[WHOLE.index("# Using") :] + hung).complete


def test_one_of_two_jobs_that_print_at_once_hung():
    good = prefixed(lambda _: "[1,0]<stdout>:")(nccl(hosts="aa"))
    hung = prefixed(lambda _: "[1,1]<stdout>:")(nccl([], hosts="bb").partition("# Out")[0])
    result = parsed(hung + good)
    assert (result.complete, len(result.measurements)) == (False, 2 * len(SIZES))


@pytest.mark.parametrize(
    "log",
    [ROWS.partition("        1024")[0], OSU_TABLE.partition("4     ")[0]],
    ids=["nccl", "osu"],
)
def test_a_log_whose_only_run_hung_exits_with_1_and_can_be_reported(log, tmp_path):
    status, out, _ = imported(log, tmp_path, "--out", tmp_path / "a.json")
    assert (status, "started and never printed a row" in out) == (1, True)
    assert command("report", tmp_path / "a.json", "--out", tmp_path / "a.html")[0] == 0
    assert "never printed a row" in (tmp_path / "a.html").read_text()


def test_the_errors_in_json_are_quoted():
    result = parsed(json.dumps(JSON | {"errors": ["", "a: unhandled system error"]}))
    assert not result.complete
    assert "unhandled system error" in result.workload["failures"][0]


def test_a_quoted_line_holds_no_variables_and_cannot_move_the_cursor():
    line = "run.sh: line 1: 7 Segmentation fault \x07 TOKEN=hunter2 ./go"
    (said,) = parsed(WHOLE + line).workload["failures"]
    assert ("hunter2" in said, said.isprintable()) == (False, True)
