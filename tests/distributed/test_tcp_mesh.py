"""Tests the path between hosts: its all-reduce, how it is set up, and how it fails."""

import os
import signal
import socket
import threading
import time
import warnings
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from contract import CHECKS
from support import assert_same, raised, random_tensor, reference, run_ranks
from test_backend_faults import _join
from test_contract import run_check
from test_engine_faults import KILLED, _die

from gradwire.comm import mesh_setup
from gradwire.comm.connect import join_engine
from gradwire.comm.host_discovery import HostDiscovery
from gradwire.system import network


def apart(group):
    return [[rank] for rank in range(group.size)]


def connected(group, hosts=None):
    """Returns the backend, as if the ranks were on `hosts`, or each alone on its own."""
    HostDiscovery.hosts = lambda _: hosts or apart(group)
    return join_engine(group)


@pytest.mark.parametrize("name", CHECKS)
def test_the_contract_with_one_rank_on_each_host(pools, name):
    assert pools(3, emulated=(1, 1, 1)).call(run_check, "gradwire", name) == [0, 1, 2]


def _every_way_to_cut(group, hosts):
    """Reduces lengths on both sides of each switch of algorithm, and of each segment's end."""
    comm, results = connected(group, hosts), []
    one_step, segment = 2**15 // (group.size - 1) // 16 * 16, 2**17 * len(hosts)
    edges = (one_step, 2**16, segment, 2 * segment, 5 * segment)
    longest = max(edges) + 1
    inputs = [random_tensor(seed, longest, torch.int32) for seed in range(group.size)]
    expected = {op: reference(inputs, op) for op in ("sum", "min")}
    floats = torch.randn(longest, generator=torch.Generator().manual_seed(group.rank))
    for count in (0, 1, *(edge + step for edge in edges for step in (-1, 0, 1))):
        # Each length starts at another offset, so stale data from the last call would be wrong.
        first = longest - count
        for op in expected:
            comm.all_reduce(tensor := inputs[group.rank][first:].clone(), op)
            assert_same(tensor, expected[op][first:], f"{op} of {count}")
        comm.all_reduce(noise := floats[first:].clone())
        results.append(noise.view(torch.int32).sum().item())
    return comm.path(torch.float32).partition("; ")[2], results


@pytest.mark.parametrize(
    "hosts",
    [*([[rank] for rank in range(n)] for n in (2, 3, 5)), [[0, 2, 3], [1]], [[0, 1], [2, 3]]],
)
def test_every_length_is_right_and_has_the_same_bits_on_all_ranks(hosts):
    first, *others = run_ranks(sum(map(len, hosts)), _every_way_to_cut, hosts)
    assert first[0] == "between hosts, TCP on lo"
    assert others == [first] * len(others)


def _disagree(group):
    _join(group, apart(group))
    odd, tensor = group.rank == 1, torch.ones(10)
    calls = [
        lambda: dist.all_reduce(torch.ones(10**6) if odd else tensor),
        lambda: dist.all_reduce(tensor.int() if odd else tensor),
        lambda: dist.all_reduce(tensor, dist.ReduceOp.AVG if odd else dist.ReduceOp.SUM),
        lambda: dist.barrier() if odd else dist.all_reduce(tensor),
    ]
    errors = [raised(call)[:2] for call in calls]
    dist.all_reduce(tensor)
    return errors, tensor.unique().tolist()


def test_a_mismatch_is_shown_from_both_sides_and_leaves_the_group_usable():
    for errors, total in run_ranks(3, _disagree):
        assert ({kind for kind, _ in errors}, total) == ({"MismatchError"}, [3])
        assert "all_reduce(10 x float32, sum)" in errors[0][1]
        assert "rank 1 called all_reduce(1000000 x float32, sum)" in errors[0][1]


def _wait_for_rank_1(group, interrupts):
    comm = connected(group)
    if group.rank:
        return time.sleep(3)
    if interrupts:
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            comm.all_reduce(torch.ones(3))
    comm.set_timeout(1.5)
    before = time.process_time()
    return raised(comm.all_reduce, torch.ones(3))[:2], time.process_time() - before


def test_a_silent_link_is_awaited_asleep_and_named_by_its_hosts():
    (kind, text), cpu_seconds = run_ranks(2, _wait_for_rank_1, False)[0]
    host = f"{socket.gethostname()} (127.0.0.1)"
    assert (kind, cpu_seconds < 0.3) == ("WaitTimeoutError", True)
    assert "all_reduce waited 1.5 s for rank 1" in text
    assert f"the link between {host} and {host}" in text


def test_ctrl_c_ends_a_wait_and_the_group():
    assert run_ranks(2, _wait_for_rank_1, True)[0][0] == ("RankError", "all_reduce was interrupted")


def _killed_in_a_long_ring(group, death_file):
    _join(group, apart(group))
    tensor = torch.zeros(2**23)
    dist.all_reduce(tensor)
    if group.rank == 1:
        threading.Timer(0.1, _die, [death_file]).start()

    def work():
        while True:
            dist.all_reduce(tensor)

    outcome = raised(work)
    time.sleep(2)  # so that no rank learns of it from another's exit
    return outcome


def test_a_death_is_named_within_2_s_all_round_a_long_ring(tmp_path):
    outcomes = run_ranks(16, _killed_in_a_long_ring, tmp_path / "died")
    assert outcomes.pop(1) == KILLED
    for _, text, when in outcomes:
        assert "rank 1 on" in text
        assert when - float((tmp_path / "died").read_text()) < 2


def _with_strangers(group):
    """Has strangers call each listener first, and returns the sum and the listeners left open."""
    dial, strangers = network.dial, []

    def dial_after_strangers(address, port, token, number, timeout):
        for junk in (
            b"",
            b"GET / HTTP/1.1\r\n\r\n" * 9,
            bytes(len(token) + 8),
            token + b"\xff" * 8,
        ):
            strangers.append(socket.create_connection((address, port)))
            strangers[-1].sendall(junk)
        return dial(address, port, token, number, timeout)

    with mock.patch.object(network, "dial", dial_after_strangers):
        comm = connected(group)
    comm.all_reduce(tensor := torch.ones(1))
    listening = [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    return tensor.item(), listening


def test_a_listener_drops_strangers_and_closes_after_set_up():
    assert run_ranks(2, _with_strangers) == [(2, [])] * 2


def _over_ipv6(group):
    comm = connected(replace(group, address="::1"))
    comm.all_reduce(tensor := torch.ones(10**6))
    return tensor.unique().tolist(), {each.family for each in psutil.Process().net_connections()}


@pytest.mark.skipif("::1" not in network.addresses(), reason="this kernel has no IPv6")
def test_ipv6():
    assert run_ranks(2, _over_ipv6) == [([2], {socket.AF_INET6})] * 2


def _names_looked_up(group):
    with mock.patch.object(network, "resolve", return_value=[]) as resolve:
        connected(group).barrier()
    return resolve.call_count


def test_a_rank_that_knows_its_address_does_not_wait_for_a_name_server():
    assert run_ranks(2, _names_looked_up) == [0, 0]


def _behind_a_firewall(group):
    mesh_setup._CONNECT_SECONDS = 1
    if group.rank == 2:
        network.dial = mock.Mock(side_effect=ConnectionRefusedError("refused"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comm = connected(group)
    comm.all_reduce(tensor := torch.ones(10**5))
    comm.all_to_all(parts := torch.zeros(3), torch.full((3,), float(group.rank)))
    assert parts.tolist() == [0, 1, 2]
    comm.barrier()
    texts = [str(each.message) for each in caught]
    return tensor.unique().tolist(), "Gloo's TCP" in comm.path(torch.float32), texts


def test_where_two_ranks_cannot_connect_all_use_gloo_with_one_warning():
    (*first, (warning,)), *others = run_ranks(3, _behind_a_firewall)
    assert (first, others) == ([[3], True], [([3], True, [])] * 2)
    assert "falls back to Gloo: rank 2 cannot reach rank 0" in warning


def _with_another_version(group):
    mesh_setup.version = lambda _: f"0.{group.rank}"
    return raised(connected, group)[1]


def test_different_versions_refuse_each_other_by_name():
    first, second = run_ranks(2, _with_another_version)
    assert "rank 0 has gradwire 0.0, but rank 1 has 0.1" in first
    assert "rank 1 has gradwire 0.1, but rank 0 has 0.0" in second
