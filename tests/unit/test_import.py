"""Tests importing logs in each layout that the tools have printed. The figures are synthetic."""

import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import command
from support import GRADWIRE

from gradwire import UsageError, load_result
from gradwire.importers.logs import parse_log

SIZES = [2**power for power in range(10, 34, 1)]
LAYOUTS = {
    "2019": ("type redop", "error", "float sum", "2e-07", ""),
    "blank redop": ("type redop", "error", "float", "N/A", ""),
    "2022": ("type redop root", "#wrong", "float sum -1", "0", ""),
    "2025": (
        "type redop root",
        "#wrong i_min i_max i_p99 i_cv%",
        "float sum -1",
        "0 1.0 2.0 2.0 0.5",
        "2025-03-01 10:00:00",
    ),
    "rccl": ("type redop root", "#wrong", "float sum -1", "0", "RING SIMPLE 16"),
}


def microseconds(size, rate=25e9):
    """Returns the microseconds that `size` bytes take at `rate`, with 20 us of latency."""
    return round(20 + size / rate * 1e6, 2)


def nccl(sizes=SIZES, hosts=("a", "a", "b", "b"), layout="2022", rate=25e9, name="all_reduce"):
    """Returns a log of nccl-tests. `hosts` has each rank's host, and `rate` is the algbw."""
    lead, tail, cells, errors, end = LAYOUTS[layout]
    lines = [f"# Collective test starting: {name}_perf"] * bool(name)
    lines += ["# nThread 1 nGpus 1 minBytes 8 maxBytes 64 step: 2(factor)", "# Using devices"]
    lines += [
        f"#  Rank {n:2} Group  0 Pid  {n + 70} on {host:>10} device  0 [0x07] A GPU"
        for n, host in enumerate(hosts)
    ]
    group = f"time   algbw   busbw {tail}"
    extra = {"rccl": "algo proto nchannels", "2025": "timestamp"}.get(layout, "")
    lines += [
        "#          out-of-place        in-place",
        f"#  size  count  {lead}  {group}  {group} {extra}",
    ]
    lines.append("#   (B)  (elements)   (us)  (GB/s)  (GB/s)   (us)  (GB/s)  (GB/s)")
    for size in sizes:
        time, factor = microseconds(size, rate), 2 * (len(hosts) - 1) / len(hosts)
        groups = [
            f"{t:9.2f} {size / t / 1e3:7.2f} {size / t / 1e3 * factor:7.2f}  {errors}"
            for t in (time, time + 1)
        ]
        lines.append(f"{size:12} {size // 4:12}  {cells} {' '.join(groups)}  {end}")
    return "\n".join(
        [*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1.0", "#", ""]
    )


def parsed(text, ranks=None, hosts=None):
    return parse_log(text if isinstance(text, bytes) else text.encode(), "log", ranks, hosts)


def figures(result):
    """Returns each measurement's collective, ranks, hosts, size and time."""
    return [(r.benchmark, r.ranks, r.hosts, r.bytes, r.seconds.median) for r in result.measurements]


EXPECTED = [
    ("allreduce", 4, 2, size, pytest.approx((microseconds(size) + extra) * 1e-6))
    for size in SIZES
    for extra in (0, 1)
]


def imported(text, tmp_path, *flags):
    """Runs `gradwire import` on `text`, and returns its status, output and errors."""
    (tmp_path / "log").write_text(text)
    return command("import", tmp_path / "log", *flags)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_columns_come_from_the_header(layout):
    result = parsed(nccl(layout=layout))
    assert figures(result) == EXPECTED
    first = result.measurements[0]
    assert (first.backend, first.statistic) == ("rccl" if layout == "rccl" else "nccl", "mean_rank")
    assert (first.seconds.low, first.seconds.high, result.workload["notes"]) == (None, None, [])


def prefixed(prefix):
    """Returns a function that puts `prefix(n)` before line n of a text."""
    return lambda text: "".join(prefix(n) + line + "\n" for n, line in enumerate(text.splitlines()))


MANGLED = {
    "Windows": lambda text: text.replace("\n", "\r\n"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "Latin-1": lambda text: ("$ été\n" + text).encode("latin-1"),
    "colour": lambda text: text.replace("\n", "\x1b[0m\n\x1b[1;32m"),
    "a browser": lambda text: text.replace("  ", "\xa0 "),
    "a shell": lambda text: f"```\nme@box:~$ mpirun -np 4 ./go -e 8G\n{text}me@box:~$\n```",
    "Open MPI": prefixed(lambda _: "[1,0]<stdout>:"),
    "srun": prefixed(lambda _: " 0: "),
    "a mail": prefixed(lambda _: "> "),
    "kubectl": prefixed(lambda n: f"[pod/x-0/y] 2025-01-02T03:04:{n:02}.123456789Z "),
    "grep -n": prefixed(lambda n: f"{n + 1}:"),
    "cat -n": prefixed(lambda n: f"{n + 1:6}\t"),
}


@pytest.mark.parametrize("mangle", MANGLED)
def test_pasted_prefixed_and_reencoded_logs_give_the_same_figures(mangle):
    assert figures(parsed(MANGLED[mangle](nccl()))) == EXPECTED
    assert figures(parsed(MANGLED[mangle](OSU), 4)) == figures(parsed(OSU, 4))


def test_broken_rows_are_dropped_and_counted_and_repeats_are_joined():
    lines = nccl([0, 8, 8, 16, 32, 64]).splitlines()
    info = "a:70:70 [0] NCCL INFO 2 4 coll channels"
    lines[-6] = lines[-6].replace("-1", f"-1{info}\n")
    lines[-5] = f"{info}\n{lines[-5]}"
    result = parsed("\n".join([*lines[:-4], lines[-4][:-24]]))
    assert [(row.bytes, len(row.samples[0])) for row in result.measurements[::2]] == [
        (8, 2),
        (32, 1),
    ]
    assert result.workload["notes"][0].startswith("Dropped 3 rows: 1 of size 0; 2 cut short")


def test_several_runs_stay_apart_even_after_one_that_died():
    runs = [nccl([]), nccl([8], ("a", "b"), name="broadcast"), nccl([8]), nccl([8])]
    rows = parsed("".join(runs)).measurements[::2]
    found = [(row.benchmark, row.ranks, row.settings.get("run")) for row in rows]
    assert found == [("broadcast", 2, None), ("allreduce", 4, None), ("allreduce", 4, 2)]


def test_a_run_that_crashed_or_failed_its_own_check_is_not_healthy(tmp_path):
    status, out, _ = imported(nccl() + "a: Test NCCL failure common.cu:1005", tmp_path)
    assert (status, "ends in a failure" in out) == (1, True)
    assert imported(nccl().replace("0 OK", "3 FAILED"), tmp_path)[0] == 1


def test_ranks_that_contradict_the_log_are_refused(tmp_path):
    assert "has 4 ranks, not 8" in imported(nccl(), tmp_path, "--ranks", 8, "--hosts", 4)[2]
    cut = nccl().replace("Rank  2", "").replace("Rank  3", "")
    assert "never tested" not in imported(cut, tmp_path, "--link", "1gbit")[1]
    assert figures(parsed(cut, 4, 2)) == EXPECTED


def test_json_lists_one_device_for_a_process_with_several():
    config = {"ngpus": 8, "devices": [{"rank": 8 * n, "hostname": "ab"[n]} for n in (0, 1)]}
    assert figures(parsed(json.dumps(JSON | {"config": config})))[0][1:3] == (16, 2)


def test_an_unnamed_collective_is_guessed_and_marked_as_a_guess():
    result = parsed(nccl(name=None))
    assert figures(result) == EXPECTED
    assert result.measurements[0].settings["guessed"]
    assert (
        parsed(nccl([8], name=None, layout="blank redop")).measurements[0].benchmark == "allgather"
    )


def test_wrong_values_fail_the_command(tmp_path):
    status, out, _ = imported(nccl([8]).replace("  0  \n", "  12  \n"), tmp_path)
    assert (status, "FAILED at 8 B: 12 values were wrong." in out) == (1, True)
    old = nccl([8], layout="2019").replace("0 OK", "2 FAILED")
    assert {row.status for row in parsed(old).measurements} == {"failed"}


def interleave_lines(a, b):
    return "\n".join(
        line for pair in zip(a.splitlines(), b.splitlines(), strict=True) for line in pair
    )


@pytest.mark.parametrize("join", ["one after the other", "interleaved", "interleaved, with tags"])
def test_two_separate_jobs_never_tested_the_network(join, tmp_path):
    jobs = [nccl(hosts=(host, host)) for host in "ab"]
    if "tags" in join:
        jobs = [prefixed(lambda _, n=n: f"[1,{n}]<stdout>:")(job) for n, job in enumerate(jobs)]
    text = interleave_lines(*jobs) if "interleaved" in join else "".join(jobs)
    status, out, _ = imported(text, tmp_path, "--link", "200gbit")
    assert status == 0
    assert "The network was never tested: this log holds 2 separate jobs, on a and b" in out
    assert "normal" not in out
    assert {(row.ranks, row.hosts) for row in parsed(text).measurements} == {(2, 1)}


@pytest.mark.parametrize(("rate", "word"), [(15e9, "That is normal: 90%"), (5e9, "low: 30%")])
def test_sweeps_that_start_at_different_sizes_get_one_verdict(rate, word, tmp_path):
    outs = [imported(nccl(SIZES[n:], rate=rate), tmp_path, "--link", "200gbit")[1] for n in (0, 18)]
    verdicts = [out[out.index("The busbw levels off") :] for out in outs]
    assert verdicts[0] == verdicts[1]
    assert word in verdicts[0]
    assert ("Findings" in verdicts[0]) == ("low" in word)


def test_no_verdict_before_the_plateau_and_only_ports_in_use_count(tmp_path):
    out = imported(nccl(SIZES[:8]), tmp_path, "--link", "200gbit")[1]
    assert ("has not levelled off" in out, "low" in out.split()) == (True, False)
    assert (
        "normal: 75% of the 50.0 GB/s"
        in imported(nccl(rate=25.05e9), tmp_path, "--link", "8x200gbit")[1]
    )


def test_sockets_in_the_log_are_pointed_out(tmp_path):
    text = nccl().replace("#          out", "a:70:70 [0] NCCL INFO Using network Socket\n#  out")
    assert "- NCCL uses sockets" in imported(text, tmp_path)[1]


JSON = {
    "version": 2,
    "args": ["./build/all_gather_perf", "--token=hunter2"],
    "env": ["TOKEN=hunter2"],
    "config": {"devices": [{"rank": n, "hostname": "ab"[n]} for n in (0, 1)]},
    "results": [
        {
            "size": 1024, "count": 128, "type": "half", "redop": "none", "root": "    -1",
            "out_of_place": {"time": 12.5, "alg_bw": 0.08, "bus_bw": 0.04, "nwrong": "nan"},
            "in_place": None,
        }
    ],
    "average_bus_bandwidith": {"bandwidith": 1, "okay": "true"},
}  # fmt: skip


def test_json_from_standard_input_without_its_secrets(tmp_path):
    flags = [GRADWIRE, "import", "-", "--out", tmp_path / "a.json"]
    run = subprocess.run(
        flags, input=json.dumps(JSON).encode("utf-16"), capture_output=True, timeout=60
    )
    assert run.returncode == 0, run.stderr
    assert figures(load_result(tmp_path / "a.json")) == [
        ("allgather", 2, 2, 1024, pytest.approx(12.5e-6))
    ]
    assert b"hunter2" not in run.stdout + (tmp_path / "a.json").read_bytes()


OSU = """
# OSU MPI-CUDA Allreduce Latency Test v7.5
# Datatype: MPI_FLOAT.
# Size       Avg Latency(us)   Min Latency(us)   Max Latency(us)  Iterations  Validation
4                       2.50              2.00              3.00        1000        Pass
1048576               400.00            390.00            410.00         100        Pass

# OSU MPI Bandwidth Test
# Size      Bandwidth (MB/s)
1000000             12500.00
# OSU MPI Latency Test v5.6.2
# Size          Latency (us)
0                       1.10
8                       1.25
# OSU MPI Allgather Latency Test v7.1
# Size       Avg Latency(us)
16                      3.00
# OSU MPI Barrier Latency Test v7.1
# Avg Latency(us)
             1.23
"""


def test_osu_has_a_table_for_each_datatype():
    first, _, _ = OSU.partition("# OSU MPI Band")
    second = first.partition("v7.5")[2].replace("FLOAT", "INT").replace("Pass", "Fail")
    rows = parsed(first + second, 4).measurements
    assert [(row.settings["dtype"], row.status) for row in rows] == [
        *[("float32", "ok")] * 2,
        *[("int32", "failed")] * 2,
    ]


def test_each_osu_benchmark_is_read_or_left_out():
    result = parsed(OSU, 4, 2)
    assert figures(result) == [
        ("allreduce", 4, 2, 4, pytest.approx(2.5e-6)),
        ("allreduce", 4, 2, 2**20, pytest.approx(400e-6)),
        ("stream", 2, 2, 10**6, pytest.approx(80e-6)),
        ("pingpong", 2, 2, 8, pytest.approx(1.25e-6)),
        ("allgather", 4, 2, 64, pytest.approx(3e-6)),
    ]
    assert "Left out OSU's Barrier Latency test" in result.workload["notes"][1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "no rows"),
        (nccl([0]), "Dropped 1 row: 1 of size 0"),
        ("#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res", "before 2019"),
        (OSU, "give --ranks"),
        (nccl().replace("Rank", ""), "give --ranks"),
        (nccl().replace("Rank  1", "..."), "lacks some ranks' lines"),
        (json.dumps(JSON)[:-30], "truncated"),
        (json.dumps(JSON | {"version": 9}), "upgrade gradwire"),
        ('{"format": 1, "measurements": []}', "gradwire report"),
    ],
    ids=range(9),
)
def test_what_cannot_be_imported_says_why_and_writes_nothing(text, said, tmp_path):
    status, out, errors = imported(text, tmp_path, "--out", tmp_path / "a.json")
    assert (status, out, errors.count("\n"), (tmp_path / "a.json").exists()) == (2, "", 1, False)
    assert said in errors


def test_the_log_is_not_replaced_and_a_huge_one_is_refused(tmp_path):
    assert "would replace the input" in imported(nccl(), tmp_path, "--out", tmp_path / "log")[2]
    with (tmp_path / "log").open("w") as file:
        for size, limit in ((2**33, "64 MiB"), (2**40, "16 GiB")):
            file.truncate(size)
            assert f"larger than {limit}" in command("import", tmp_path / "log")[2]


@given(st.sampled_from([nccl(SIZES[::6]), nccl(SIZES[::6], layout="2019"), OSU]), st.data())
def test_a_log_cut_anywhere_gives_no_figure_that_the_whole_does_not(text, data):
    whole = figures(parsed(text, 4))
    try:
        found = figures(parsed(text[: data.draw(st.integers(0, len(text)))], 4))
    except UsageError:
        found = []
    assert set(found) <= set(whole)


@pytest.mark.slow
@given(st.sampled_from([nccl(SIZES[::6]), OSU, json.dumps(JSON)]), st.data())
def test_a_log_with_any_word_changed_is_read_or_refused(tmp_path_factory, text, data):
    words = text.split(" ")
    odd = st.sampled_from(["", "0", "-1", "1e99", "9" * 30, "nan", "inf", "N/A", "\n", "null,"])
    places = [index for index, word in enumerate(words) if word]
    words[data.draw(st.sampled_from(places))] = data.draw(odd | st.text(max_size=4))
    folder = tmp_path_factory.getbasetemp()
    status = imported(
        " ".join(words), folder, "--ranks", 4, "--link", "1gbit", "--out", folder / "i.json"
    )[0]
    assert status == 2 or load_result(folder / "i.json").measurements
