"""The doctor's judgement, on results whose faults are known."""

from itertools import permutations

from gradwire.benchmarks.doctor.findings import faults
from gradwire.benchmarks.doctor.links import nccl_transports
from gradwire.results.schema import Measurement, Result

GIGABIT = 125e6


def judged(names="abcd", rate=lambda a, b: GIGABIT, link=None, **last_rank):
    ranks = [
        {
            "rank": index,
            "host": index,
            "address": f"198.18.0.{index + 1}",
            "interface": "ens5",
            "interface_named": False,
            "name_resolves_to": None,
            "versions": {"torch": "2.13.0"},
            "rdma_ports": [],
            "gpu": None,
        }
        for index in range(len(names))
    ]
    ranks[-1] |= last_rank
    rows = [
        Measurement(
            benchmark="bandwidth",
            backend="tcp",
            ranks=2,
            hosts=2,
            bytes=10**7,
            settings={"from": a, "to": b},
            status="ok",
            samples=[[[10**7 / rate(a, b)], [9.0 if a == "a" else 10**7 / rate(a, b)]]],
        )
        for a, b in permutations(names, 2)
    ]
    environment = {"hosts": list(names), "ranks": ranks, "link_bytes_per_second": link}
    return [*map(str, faults(Result(complete=True, environment=environment, measurements=rows)))]


def slowed(test):
    return lambda a, b: GIGABIT / 4 if test(a, b) else GIGABIT


def test_a_healthy_cluster_with_a_noisy_sample_has_no_fault():
    assert judged() == judged(link=GIGABIT) == judged("a") == []


def test_a_slow_host_is_named_and_its_peers_are_not():
    for names in ("abc", "abcd", "abcdefgh"):
        (fault,) = judged(names, slowed(lambda a, b: "c" in (a, b)))
        assert fault.startswith("c has a slow link: 250 Mbit/s to and from every other host")
    (fault,) = judged(rate=slowed(lambda a, b: a == "c"))
    assert "c has a slow link: 250 Mbit/s to every other" in fault


def test_two_slow_hosts_of_four_are_both_named():
    found = judged(rate=slowed(lambda a, b: {a, b} & {"b", "c"}))
    assert [fault.split(":")[0] for fault in found] == ["b has a slow link", "c has a slow link"]


def test_one_slow_pair_blames_no_host():
    (fault,) = judged(rate=slowed(lambda a, b: (a, b) == ("b", "d")))
    assert fault.startswith("The link from b to d is slow")


def test_sockets_are_held_to_the_stated_rate_up_to_10_gbit():
    for link in (10 * GIGABIT, 400 * GIGABIT):
        (fault,) = judged("ab", link=link)
        assert fault.startswith("Every link is slow: at most 1.00 Gbit/s, against 10.0 Gbit/s")
    assert judged("ab", lambda a, b: 20 * GIGABIT, link=400 * GIGABIT) == []


def test_a_stated_rate_does_not_excuse_a_host_far_below_the_others():
    (fault,) = judged(rate=slowed(lambda a, b: "c" in (a, b)), link=GIGABIT / 10)
    assert fault.startswith("c has a slow link")


def test_versions_and_loopback_addresses():
    (fault,) = judged(versions={"torch": "2.11.0"})
    assert "torch differ: 2.13.0 on rank 0, rank 1, rank 2; 2.11.0 on rank 3" in fault
    (fault,) = judged(name_resolves_to="127.0.1.1")
    assert "name of d resolves to the loopback address 127.0.1.1" in fault
    assert "there to ens5" in fault
    assert judged(name_resolves_to="127.0.1.1", interface_named=True) == []


def test_nccl_on_sockets_beside_an_active_rdma_port():
    log = (
        "n:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0\n"
        "n:1:2 [0] NCCL INFO Channel 01/0 : 0[0] -> 2[1] via P2P/CUMEM/read\n"
    )
    assert nccl_transports(log) == "NET/Socket, P2P/CUMEM/read"
    (fault,) = judged(nccl_transport=nccl_transports(log), rdma_ports=["mlx5_0:1"])
    assert fault.startswith("NCCL uses sockets on d, although RDMA port mlx5_0:1 is active")
    assert judged(nccl_transport="NET/IB/GDRDMA", rdma_ports=["mlx5_0:1"]) == []
