"""Tests what `gradwire import` and `predict` conclude from a log, and when they cannot."""

import json
import re
from pathlib import Path

import pytest
from made_up import command
from test_import import SIZES, imported, nccl

from gradwire import load_result

LOGS = Path(__file__).parents[1] / "logs"


def import_output(name, flags=""):
    """Returns what `gradwire import` prints for a log in tests/logs."""
    status, out, errors = command("import", LOGS / f"{name}.log", *flags.split())
    assert status == 0, errors
    return out


def hosts_of(count, each):
    return [f"node{host}" for host in range(count) for _ in range(each)]


def sweep(rates, ranks=2):
    """Returns a named all-reduce on two hosts, from the algbw in GB/s at each size."""
    logs = [nccl([size], hosts_of(2, ranks // 2), rate=rates[size] * 1e9) for size in rates]
    lines = logs[0].splitlines()
    return "\n".join([*lines[:-4], *(log.splitlines()[-4] for log in logs), *lines[-3:]])


@pytest.mark.parametrize("link", ["32x100gbit", "16x200gbit", "8x400gbit", "3200gbit"])
def test_a_host_is_judged_by_all_of_its_ports(link):
    out = import_output("many_ports_degraded", f"--link {link}")
    assert "That is low: 25% of the 400 GB/s" in out
    assert "- The bandwidth of allreduce on 16 ranks is low" in out
    out = import_output("many_ports_healthy", f"--link {link}")
    assert "That is normal for 2 hosts" in out
    assert "256 GB/s, which is 64% of its rate" in out
    assert "Findings" not in out


@pytest.mark.parametrize(
    ("busbw", "link", "said"),
    [
        (40, "16x100gbit", "That is low: 40% of the 100 GB/s"),
        (95, "16x100gbit", "cannot be judged: it is 47% of the whole link"),
        (190, "16x100gbit", "That is normal: 95% of the 200 GB/s"),
        (95, "8x200gbit", "can use all of a host's ports, they got only 47% of 200 GB/s"),
        (190, "8x200gbit", "That is normal: 95% of the 200 GB/s"),
    ],
)
def test_four_ranks_on_a_host_may_or_may_not_have_all_its_ports(busbw, link, said, tmp_path):
    log = nccl(hosts=hosts_of(2, 4), rate=busbw * 1e9 / 1.75)
    assert said in imported(log, tmp_path, "--link", link)[1]


def test_a_tree_on_two_hosts_explains_a_busbw_above_the_line_rate():
    out = import_output("two_hosts_above_line_rate", "--link 4x100gbit")
    assert "a tree algorithm sends fewer bytes than busbw assumes" in out
    assert "the link carried 30.4 GB/s, which is 61% of its rate" in out


@pytest.mark.parametrize(
    ("algbw", "said"),
    [(30, "carried 45.0 GB/s, which is 90% of its rate"), (45, "(SHARP)"), (55, "too much")],
)
def test_what_can_explain_a_busbw_above_the_line_rate_on_four_hosts(algbw, said, tmp_path):
    log = nccl(hosts=hosts_of(4, 8), rate=algbw * 1e9)
    assert said in imported(log, tmp_path, "--link", "400gbit")[1]


def test_a_rate_that_no_algorithm_explains_may_be_nvlink(tmp_path):
    out = import_output("nvlink_across_hosts", "--link 4x400gbit")
    assert "may share one NVLink domain, in which case the network was not tested" in out
    assert "Check --link" in out
    # Without a finding, its report would open with "Nothing was found to be wrong".
    assert "- The network may not have been tested: allreduce on 8 ranks gets 830 GB/s" in out
    assert "normal" not in out
    # With one rank on each of two hosts, busbw is the rate on the wire.
    out = imported(nccl(hosts="ab", rate=15e9), tmp_path, "--link", "100gbit")[1]
    assert ("too much for this link" in out, "normal" in out) == (True, False)


@pytest.mark.parametrize("flags", ["", "--link 100gbit"])
def test_a_fall_at_the_largest_size_is_no_plateau(flags):
    out = import_output("collapse_at_largest", flags)
    assert "falls from 12.2 GB/s at 256 MiB to 7.00 GB/s at 1 GiB, so it does not level off" in out
    assert "- The bandwidth of allreduce on 2 ranks falls" in out
    assert "normal" not in out


def test_a_fall_is_seen_after_it_has_levelled_off_and_noise_is_no_fall(tmp_path):
    def out(*rates):
        log = sweep(dict(zip(SIZES[-4:], rates, strict=True)))
        return imported(log, tmp_path, "--link", "100gbit")[1]

    assert "falls from 12.0 GB/s at 1 GiB to 7.00 GB/s" in out(12, 7, 7, 7)
    assert "Findings" not in out(12, 11, 12, 11)
    assert "That is normal: 96%" in out(12, 12, 7, 12)


def test_sizes_that_are_not_aligned_do_not_count_against_the_link(tmp_path):
    out = import_output("odd_size_cliff", "--link 100gbit")
    assert "levels off at 11.5 GB/s" in out
    assert "That is normal: 92%" in out
    assert "not aligned, such as 1,073,741,828 bytes, get 4.00 GB/s" in out
    assert "536,870,916 B" in out
    only_odd = sweep({2**29 + 4: 4, 2**30 + 4: 4})
    out = imported(only_odd, tmp_path, "--link", "100gbit")[1]
    assert ("cannot be judged: sizes that are not multiples" in out, "Findings" in out) == (
        True,
        False,
    )
    harmless = sweep({2**29: 11.5, 2**29 + 4: 11.4, 2**30: 11.5, 2**30 + 4: 11.4})
    assert "aligned" not in imported(harmless, tmp_path, "--link", "100gbit")[1]


def test_a_sweep_that_falls_is_still_low_or_impossible_if_every_size_is(tmp_path):
    out = imported(sweep({2**28: 3, 2**29: 3, 2**30: 2}), tmp_path, "--link", "100gbit")[1]
    assert "so it does not level off. That is low: 16%" in out
    assert "- The bandwidth of allreduce on 2 ranks is low: 2.00 GB/s" in out
    out = imported(sweep({2**28: 90, 2**29: 90, 2**30: 60}), tmp_path, "--link", "100gbit")[1]
    assert "may share one NVLink domain" in out


@pytest.mark.parametrize("slow", SIZES[-3:-1])
def test_a_deep_dip_is_reported_and_does_not_hide_the_plateau(slow, tmp_path):
    rates = dict.fromkeys(SIZES[-4:], 12)
    out = imported(sweep(rates | {slow: 3}), tmp_path, "--link", "100gbit")[1]
    assert "The busbw levels off at 12.0 GB/s" in out
    assert (
        f"dips to 3.00 GB/s at {slow >> 30} GiB, where smaller and larger sizes reach 12.0" in out
    )
    assert "Findings" not in imported(sweep(rates | {slow: 8}), tmp_path, "--link", "100gbit")[1]


def test_an_unaligned_size_is_compared_with_its_neighbour_and_not_the_plateau(tmp_path):
    log = sweep({2**26: 6, 2**26 + 4: 2, 2**29: 11.5, 2**30: 11.5})
    assert "where aligned ones reach 5.99 GB/s" in imported(log, tmp_path)[1]


def test_one_of_sixteen_ranks_on_a_host_is_expected_to_use_one_of_sixteen_ports(tmp_path):
    log = nccl(hosts=hosts_of(2, 16), rate=12e9, name="sendrecv")
    log = re.sub(r"(\d+\.\d\d) +\d+\.\d\d  0", r"\1 \1 0", log)  # its busbw is its algbw
    assert "normal: 96% of the 12.5 GB/s" in imported(log, tmp_path, "--link", "16x100gbit")[1]


def test_osus_tables_of_mpi_and_nccl_have_different_headings(tmp_path):
    table = "# OSU MPI Allreduce Latency Test v7.5\n# Size Avg Latency(us)\n1024 20.00\n"
    out = imported(table + table.replace("MPI", "NCCL-CUDA"), tmp_path, "--ranks", 2)[1]
    assert (out.count("from osu"), out.count("from osu on NCCL")) == (2, 1)


def test_predict_says_that_its_rate_is_from_a_run_that_crashed(tmp_path):
    command("import", LOGS / "nccl_segfault.log", "--out", tmp_path / "a.json")
    out = command("predict", "--params", "1B", "--from", tmp_path / "a.json")[1]
    assert "The rate at 256 MiB of an imported run is used, although the run is incomplete" in out


def test_one_rank_tests_no_link():
    out = import_output("one_rank")
    assert "One rank exchanges nothing, so no link was tested" in out
    assert "level" not in out


def test_wrong_values_and_doubtful_ranks_get_no_verdict(tmp_path):
    wrong = nccl(rate=15e9).replace("  0  \n", "  12  \n", 1)
    assert (
        "cannot be judged: the run gave wrong" in imported(wrong, tmp_path, "--link", "200gbit")[1]
    )
    cut = re.sub(r".*Rank  3.*\n", "", nccl(rate=15e9))
    out = imported(cut, tmp_path, "--link", "200gbit")[1]
    assert "its ratio to algbw implies 4 ranks" in out
    assert "cannot be judged: the number of ranks is in doubt" in out


def test_a_crashed_run_that_an_earlier_release_saved_gets_no_verdict(tmp_path):
    stored = json.loads((LOGS.parent / "released/result-1-imported.json").read_text())
    (tmp_path / "a.json").write_text(json.dumps(stored | {"complete": False}))
    assert command("report", tmp_path / "a.json", "--out", tmp_path / "a.md")[0] == 0
    assert "cannot be judged: the run is incomplete" in (tmp_path / "a.md").read_text()


@pytest.fixture
def predict(tmp_path):
    """Gives a function that returns the seconds by strategy and hosts, and `predict`'s output."""

    def run(flags, log=None, link=None):
        given = []
        if log:
            import_output(log, f"--out {tmp_path}/log.json" + f" --link {link}" * bool(link))
            given = ["--from", tmp_path / "log.json"]
        common = ["--params", "250e6", "--latency", "0", "--out", tmp_path / "p.json"]
        status, out, errors = command("predict", *common, *given, *flags.split())
        rows = load_result(tmp_path / "p.json").measurements if status == 0 else []
        return {(r.settings["strategy"], r.hosts): r.seconds.median for r in rows}, out + errors

    return run


@pytest.mark.parametrize("ranks", [1, 4, 8])
def test_predict_gives_one_step_for_one_link_however_it_is_split_into_ports(ranks, predict):
    flags = f"--hosts 2,64 --ranks-per-host {ranks} --device cuda --link"
    few, many = (predict(f"{flags} {link}")[0] for link in ("8x400gbit", "32x100gbit"))
    assert few == many
    assert few["ddp", 2] == pytest.approx(2 * (1 - 1 / (2 * ranks)) / (50 * ranks))


def test_predict_takes_a_degraded_link_as_it_was_measured(predict):
    seconds, _ = predict("--hosts 2 --link 8x400gbit", "many_ports_degraded", "32x100gbit")
    assert seconds["ddp", 2] == pytest.approx(1.875 / 100, rel=0.001)


@pytest.mark.parametrize("flags", ["", "--link 4x100gbit"])
def test_predict_keeps_a_trees_busbw_to_the_hosts_that_it_ran_on(flags, predict):
    seconds, out = predict(f"--hosts 2,64 {flags}", "two_hosts_above_line_rate", "4x100gbit")
    assert seconds["ddp", 2] == pytest.approx(1 / 30.4, rel=0.001)
    assert seconds["ddp", 64] == pytest.approx(2 * 511 / 512 / 30.4, rel=0.001)
    assert seconds["fsdp", 2] == pytest.approx(3 * 15 / 16 / 30.4, rel=0.001)
    assert "is above the line rate" in out


def test_predict_says_that_two_hosts_of_an_unknown_link_may_have_run_a_tree(predict):
    out = predict("--hosts 64", "two_hosts_above_line_rate")[1]
    assert "If a tree ran, the wire carried only 243 Gbit/s" in out


def test_predict_uses_neither_nvlink_nor_odd_sizes_as_the_networks_rate(predict):
    seconds, errors = predict("--hosts 64", "nvlink_across_hosts", "4x400gbit")
    assert (seconds, "give --link" in errors, "NVLink" in errors) == ({}, True, True)
    assert predict("--hosts 2", "odd_size_cliff")[0]["ddp", 2] == pytest.approx(1 / 11.5, rel=0.001)
