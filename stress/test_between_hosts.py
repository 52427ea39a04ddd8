"""Pauses ranks and takes their links down for moments, while collectives cross between hosts."""

import os
import random
import subprocess

import pytest
import torch

from gradwire.comm.connect import join_engine
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.emulation import INTERFACE, find_tool
from gradwire.launch.local.pool import LocalPool


def _trouble(rng):
    """Returns a shell script that disturbs this rank 20 times."""
    link = f"{find_tool('ip')} link set {INTERFACE}"
    kinds = [
        (f"kill -STOP {os.getpid()}", f"kill -CONT {os.getpid()}"),
        (f"{link} down", f"{link} up"),
    ]
    lines = [
        f"sleep {rng.random() / 2:.3f}; {begin}; sleep {rng.random() / 5:.3f}; {end}"
        for begin, end in rng.choices(kinds, k=20)
    ]
    return "\n".join(lines)


def disturbed_collectives(rank):
    comm, shared = join_engine(rank.group.with_prefix("disturbed")), random.Random(0)
    over, calls = torch.zeros(1), 0
    with subprocess.Popen(["sh", "-c", _trouble(random.Random(comm.rank))]) as helper:
        while not over:
            count, calls = shared.choice([1, 999, 70_001, 1_500_000]), calls + 1
            comm.all_reduce(total := torch.full((count,), float(calls % 100 + comm.rank)))
            assert total.min() == total.max() == comm.size * (calls % 100) + sum(range(comm.size))
            comm.all_gather(whole := torch.empty(comm.size, count), total + comm.rank)
            assert torch.equal(whole, total + torch.arange(comm.size).unsqueeze(1))
            comm.all_reduce(over.fill_(helper.poll() is not None), "min")
            rank.heartbeat()
    return calls


@pytest.mark.parametrize("hosts", [(1, 1), (2, 1, 1)])
def test_pauses_and_links_that_come_back_change_no_value(hosts):
    with LocalPool(LaunchConfig(ranks=sum(hosts), timeout=120, emulated=hosts)) as pool:
        assert min(pool.call(disturbed_collectives)) > 2
