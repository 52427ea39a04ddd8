"""What is said about results whose faults are known."""

import json
import re

import pytest
from made_up import GIGABIT, command, findings, linked, made, timed, trained
from support import ROOT, SLOW_LOADERS, gradwire

from gradwire import load_result
from gradwire.cli.reports import REPORTS
from gradwire.render.findings import all_findings


def steps(*strategies, **options):
    return [trained(strategy, **options) for strategy in (*strategies, "none")]


def test_nothing_is_said_when_nothing_is_wrong():
    assert findings(made(*steps("ps", "ddp"))) == []
    assert findings(made(*steps("ddp", hosts=2), link_bytes_per_second=1000 * GIGABIT)) == []
    assert findings(made(*linked("abcd"))) == []
    assert (
        findings(
            made(timed("allreduce", "gloo", 1, hosts=2), timed("allreduce", "limit", 0.9, hosts=2))
        )
        == []
    )


@pytest.mark.parametrize("part", ["data", "compute"])
def test_a_rank_that_is_30_ms_late_is_named(part):
    (said,) = findings(made(*steps("ddp", hosts=2, late=(2, part, 0.03))))
    assert said.startswith("Rank 2 on node1 is late by 30.0 ms")
    assert f"loses the time in {part}, not in the network" in said


def test_a_rank_that_was_late_only_in_the_steps_taken_apart_is_not_named():
    assert findings(made(trained("ddp", late=(2, "compute", 0.03)), trained("none"))) == []


def test_a_slow_link_is_named():
    (said,) = findings(made(*linked("abcd", lambda a, b: GIGABIT / (5 if a + b == "bd" else 1))))
    assert said.startswith("The link from b to d is slow: 200 Mbit/s")
    shaped = {"ranks": [1, 1], "link_bytes_per_second": [GIGABIT, GIGABIT / 5]}
    (said,) = findings(made(timed("allreduce", "gloo", 1, hosts=2), emulated=shaped))
    assert said.startswith("node1 has a slow link: 200 Mbit/s, against 1.00 Gbit/s")


def test_waiting_is_not_taken_for_transfer_nor_hidden_transfer_for_exposed():
    (said,) = findings(made(*steps("ddp", compute=0.005, transfer=5e-5, late=(1, "compute", 4e-3))))
    assert said.startswith("Rank 1 is late by 4.00 ms")
    assert findings(made(*steps("ddp", transfer=0.002, whole=0.06))) == []
    (said,) = findings(made(*steps("ddp", transfer=0.05, whole=0.08)))
    assert "holds up ddp (gloo) for 50.0 ms" in said
    assert "another 30.0 ms hidden behind compute" in said


def test_a_slow_loader_is_named_and_the_network_is_not():
    (said,) = findings(made(*steps("ddp", hosts=2, data=0.5, transfer=0.2)))
    assert said.startswith("The data loader is the slow part: 500 ms")
    assert "num_workers" in said


def test_nccl_on_sockets_beside_an_rdma_port():
    facts = {"nccl_transport": "NET/Socket", "rdma_ports": ["mlx5_0:1"]}
    said = findings(made(*steps("ddp", hosts=2), each_rank=facts))
    assert said[0].startswith("NCCL uses sockets on node0, although RDMA port mlx5_0:1 is active")


def test_what_the_link_does_not_explain_is_called_unexplained():
    def said(link):
        rows = steps("ddp", ranks=2, hosts=2, compute=2, transfer=1)
        return " ".join(findings(made(*rows, link_bytes_per_second=link)))

    assert "unexplained" not in said(GIGABIT)
    assert re.search(r"at most 80.0 ms; the other 92\d ms is unexplained", said(10 * GIGABIT))
    rows = [timed("allreduce", name, time, hosts=2) for name, time in (("gloo", 1), ("limit", 0.1))]
    assert re.search(r"the other (899|90\d) ms is unexplained", findings(made(*rows))[0])


def test_a_training_step_is_allowed_the_bytes_of_its_algorithm():
    def said(algorithm):
        rows = steps("allreduce", ranks=8, hosts=2, compute=2, transfer=3)
        for row in rows:
            row.settings["algorithm"] = algorithm
        return " ".join(findings(made(*rows, link_bytes_per_second=GIGABIT)))

    assert "unexplained" in said("native/ring")
    assert "unexplained" not in said("ps")


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize(("backend", "halves"), [("nccl", 3), ("gloo", 4)])
def test_fsdp_is_allowed_its_three_collectives_for_each_micro_batch(accumulate, backend, halves):
    def said(seconds):
        rows = steps("fsdp", ranks=2, hosts=2, transfer=seconds)
        for row in rows:
            row.settings["accumulate"], row.parts = accumulate, []
            row.backend = backend if row.settings["strategy"] == "fsdp" else row.backend
        return " ".join(findings(made(*rows, link_bytes_per_second=GIGABIT)))

    on_the_link = 0.4 * halves * accumulate  # half of 100 MB takes 0.4 s at 125 MB/s
    assert "unexplained" not in said(on_the_link)
    assert f"at most {on_the_link:.2f} s; the other" in said(2 * on_the_link)


def slow_sum(seconds, algorithm, ranks=8, backend="gloo"):
    """Returns an all-reduce on two hosts, beside a link that needs 35 ms."""
    row = timed("allreduce", backend, seconds, ranks=ranks, hosts=2, algorithm=algorithm)
    return made(row, timed("allreduce", "limit", 0.035, ranks=ranks, hosts=2))


@pytest.mark.parametrize(
    ("algorithm", "ranks", "factor"),
    [
        ("ring", 8, 1.75),
        ("native", 8, 1.75),
        ("simple", 4, 4),
        ("ps", 8, 4),
        ("halving", 8, 4),
        ("simple:1k:ring", 8, 1.75),
    ],
)
def test_an_algorithm_that_sends_more_than_it_has_to_is_blamed(algorithm, ranks, factor):
    (said,) = findings(slow_sum(0.035 * factor * 1.37, algorithm, ranks))
    assert f"Its algorithm sends {factor} times the bytes" in said
    explained = float(re.search(r"which explains (\S+) ms", said)[1])
    assert explained == pytest.approx(35 * factor, rel=0.01)
    assert ("unexplained" in said, "doctor" in said) == (False, False)


def test_a_ring_is_blamed_even_if_its_bytes_are_all_that_it_loses():
    (said,) = findings(slow_sum(0.035 * 1.75, "ring"))
    assert "Its algorithm sends 1.75 times the bytes" in said
    assert findings(slow_sum(0.035 * 1.75, "native/ring")) == []


@pytest.mark.parametrize("wire", ["int8", "int4"])
def test_a_quantised_sum_on_gloo_is_not_taken_for_its_ring(wire):
    result = slow_sum(0.035 * 1.75, "native")
    for row in result.measurements:
        row.settings["wire_dtype"] = wire
    assert findings(result) == []


def test_the_link_is_not_suspected_for_a_ring_whose_ranks_share_cores():
    result = slow_sum(0.15, "ring")
    for facts in result.environment["ranks"]:
        facts["affinity"] = [0, 1]
    said = " ".join(findings(result))
    assert ("sends 1.75 times" in said, "Too few cores" in said) == (True, True)
    assert "doctor" not in said


def test_what_the_algorithm_does_not_explain_is_still_unexplained():
    (said,) = findings(slow_sum(0.5, "ring"))
    assert re.search(r"sends 1.75 times.*The other 4[34]\d ms is unexplained", said)
    for result in (slow_sum(0.5, "native/ring"), slow_sum(0.5, "native", backend="gradwire")):
        (said,) = findings(result)
        assert ("unexplained" in said, "algorithm" in said) == (True, False)


def test_the_bytes_of_an_algorithm_follow_from_where_the_ranks_are_or_from_their_count():
    in_turn = slow_sum(0.3, "ring")
    for facts in in_turn.environment["ranks"]:
        facts["host"] = facts["rank"] % 2
    assert "sends 7 times" in findings(in_turn)[0]
    counted = slow_sum(0.12, "native", backend="mpi")
    counted.measurements[0].link_bytes = 2 * 3 * 10**8
    assert "sends 3 times" in findings(counted)[0]


def test_a_gpu_that_gets_one_of_its_four_ports_has_a_slow_link():
    def said(rate):
        link = {"link_bytes_per_second": 3200 * GIGABIT, "link_ports": 32}
        return findings(made(*linked("ab", lambda *_: rate), each_rank={"gpu": "a GPU"}, **link))

    assert said(380 * GIGABIT) == []
    assert "against 400 Gbit/s expected" in said(95 * GIGABIT)[0]


def test_one_host_is_faster_and_from_which_link_two_would_win():
    rows = steps("ddp", ranks=2, hosts=2, data=0, compute=0.19, transfer=1.28)
    said = findings(made(*rows, link_bytes_per_second=625e6 / 8))[0]
    assert said.startswith("One host is faster than 2")
    # The transfer has to shrink from 1.28 s to the 0.2 s of compute.
    assert float(re.search(r"at least (\S+) Gbit/s", said)[1]) == pytest.approx(4, rel=0.02)


def test_a_faster_strategy_comes_with_its_line_of_code():
    said = findings(made(trained("ddp", transfer=0.02), *steps("ps")))
    assert said == [
        "ps (gradwire) is 1.16x as fast as ddp (gloo). To use it: optimizer = "
        'gradwire.DistributedOptimizer(optimizer, module, strategy="ps")  # in place of DDP'
    ]


def test_too_few_cores():
    row = timed("allreduce", "gloo", 1, ranks=4)
    (said,) = findings(made(row, each_rank={"affinity": [0, 1]}))
    assert said.startswith("Too few cores: 4 ranks with 4 threads in all share 2 cores")
    (said,) = findings(
        made(row, each_rank={"affinity": [*range(64)], "threads": 16, "cpu_quota": 8})
    )
    assert "a CPU quota of 8" in said
    assert "--threads 2" in said
    (said,) = findings(made(row, each_rank={"machine_cores": 64}, launcher="mpirun"))
    assert "compute, not the communication. Start it with `--bind-to none`" in said
    assert findings(made(row, each_rank={"machine_cores": 4}, launcher="mpirun")) == []


def test_a_noisy_machine():
    rows = [timed("allreduce", "gloo", 1, size=2**n, noise=0.5, seed=n) for n in range(5)]
    (said,) = findings(made(*rows))
    assert said.startswith("The machine is noisy")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "said"),
    [("late", "- Rank 1 is late by"), ("loading", "- The data loader is the slow")],
)
def test_real_ranks_are_found_out(name, said, tmp_path):
    (tmp_path / "own.py").write_text(SLOW_LOADERS)
    run = gradwire("train", "--model", f"own.py:{name}", "--iters", 4, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert said in run.stdout
    assert "Communication holds up" not in run.stdout


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (steps("ddp", hosts=2, late=(2, "compute", 0.03)), ("straggler", "warning", (2,), 0.03)),
        (steps("ddp", hosts=2, data=0.5, transfer=0.2), ("slow-data", "warning", (), 0.5)),
        (steps("ddp", transfer=0.05), ("exposed-communication", "warning", (), 0.05)),
        (
            linked("abcd", lambda a, b: GIGABIT / (5 if a + b == "bd" else 1)),
            ("slow-link", "warning", (), None),
        ),
    ],
)
def test_a_finding_has_an_id_the_ranks_at_fault_and_its_cost(rows, expected):
    (found,) = all_findings(made(*rows), REPORTS)
    assert (found.id, found.severity, found.ranks) == expected[:3]
    assert found.seconds == pytest.approx(expected[3])
    assert found.message.endswith(".")
    assert found.fix.endswith(".")


@pytest.mark.parametrize(
    ("line", "ids"),
    [
        ("import many_ports_degraded.log --link 32x100gbit", ["slow-link"]),
        ("import many_ports_healthy.log --link 32x100gbit", []),
        ("import nccl_segfault.log", ["incomplete-run"]),
        (
            "predict --params 1B --link 100mbit --compute-ms 10 --hosts 2",
            ["one-host-faster", "recommendation"],
        ),
    ],
)
def test_a_command_writes_the_findings_that_it_prints(line, ids, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/logs")
    _, printed, _ = command(*line.split(), "--out", tmp_path / "a.json")
    written = json.loads((tmp_path / "a.json").read_text())["findings"]
    assert [each["id"] for each in written] == ids
    for each in written:
        assert [*each] == ["id", "severity", "ranks", "seconds", "message", "fix"]
        assert f"- {each['message']} {each['fix']}" in printed
    assert [each.id for each in load_result(tmp_path / "a.json").findings] == ids
