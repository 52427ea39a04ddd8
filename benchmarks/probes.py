"""Measures figures that no command reports. Each function runs on every rank of a pool."""

import json
import subprocess
import time

import psutil
import torch

from gradwire.comm.backends.engine import join_host
from gradwire.launch.rank import Rank


def added_memory(rank: Rank, nbytes: int) -> int:
    """Returns the resident bytes added by joining a group and summing an ordinary tensor."""
    tensor, process = torch.ones(nbytes // 4), psutil.Process()
    before = process.memory_info().rss
    with join_host(rank.group.with_prefix(f"memory {nbytes}"))[0] as comm:
        comm.all_reduce(tensor)
        return process.memory_info().rss - before


def iperf3(rank: Rank) -> float:
    """Returns on rank 1 the bytes a second that iperf3 gets from rank 0's host, and 0 on rank 0."""
    store = rank.group.store
    if rank.group.rank == 0:
        store.set("iperf3", rank.group.address)
        server = ["iperf3", "--server", "--one-off", "--bind", rank.group.address]
        subprocess.run(server, capture_output=True, check=True, timeout=60)
        return 0
    client = ["iperf3", "--client", store.get("iperf3").decode(), "--reverse", "--json", "-t", "4"]
    time.sleep(1)
    run = subprocess.run(client, capture_output=True, check=True, timeout=60)
    return json.loads(run.stdout)["end"]["sum_received"]["bits_per_second"] / 8
