"""Computes how many bytes a collective has to move, as multiples of the tensor's size."""

from collections import Counter
from collections.abc import Sequence

from gradwire.comm.algorithms.spec import Algorithm
from gradwire.comm.algorithms.steps import steps_of

# Neither a log nor a flag says how many GPUs share a host's ports. Hosts seldom have more.
GPUS_PER_HOST = 8
# The seconds that a message takes between two hosts, where nothing has measured that.
DEFAULT_LATENCY = 50e-6
# Listing the messages of an algorithm takes time in proportion to the square of the ranks.
_MAX_RANKS_LISTED = 512
# The collectives whose tensor has one equal part for each rank.
SHARDED_COLLECTIVES = ("allgather", "reduce_scatter", "alltoall", "gather", "scatter")


def bus_factor(ranks: int, collective: str = "allreduce") -> float:
    """Returns how many tensors each rank sends at best, which is nccl-tests' busbw / algbw.

    Given a number of hosts in place of `ranks`, it returns the same for each host.
    """
    if collective == "allreduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in SHARDED_COLLECTIVES else 1


def least_crossing(collective: str, hosts: Sequence[Sequence[int]]) -> float:
    """Returns how many tensors the busiest link has to carry one way, with any algorithm.

    `hosts` lists each host's ranks. The collective is not an all-reduce, and its root is rank 0.
    """
    ranks = sum(map(len, hosts))
    elsewhere = {host[0]: (ranks - len(host)) / ranks for host in hosts}
    if collective in ("allgather", "reduce_scatter"):
        return max(elsewhere.values())
    if collective == "alltoall":
        return max(len(host) * elsewhere[host[0]] for host in hosts)
    return elsewhere[0] if collective in ("gather", "scatter") else float(len(hosts) > 1)


def crossing_factor(traffic: str, backend: str, ranks: int, hosts: int) -> float:
    """Returns how many copies of the gradients the busiest host's link carries one way.

    A ring over all ranks enters each host once, but with more pieces than one over hosts.
    """
    if hosts < 2:
        return 0
    if traffic == "central":  # all gradients go to rank 0, and only then does the sum go back
        return 2 * (ranks - ranks / hosts)
    return bus_factor(hosts if backend == "gradwire" else ranks)


def fsdp_all_reduces(backend: str) -> float:
    """Returns the bytes that FSDP sends for a micro-batch, in all-reduces of the whole model.

    Its two all-gathers and its reduce-scatter each send half as much as an all-reduce, except that
    Gloo's reduce-scatter is a whole all-reduce.
    """
    return 2 if backend == "gloo" else 1.5


def ports_in_use(ports: int, ranks_per_host: float) -> float:
    """Returns the share of a host's ports that this many ranks drive.

    A rank drives the ports next to its GPU. That is one port, unless the host has more ports than
    GPUs, as cloud hosts with 32 ports of 100 Gbit/s do.
    """
    return min(1, ranks_per_host / min(ports, GPUS_PER_HOST))


def wire_share(collective: str, ranks: int, hosts: int) -> float:
    """Returns a link's rate over busbw, if each host's ranks combine their data before it crosses.

    busbw assumes a ring over all ranks, for which this is 1. A tree on two hosts sends less.
    """
    if collective not in ("allreduce", "allgather", "reduce_scatter"):
        return 1
    return bus_factor(hosts, collective) / bus_factor(ranks, collective)


def least_wire_share(collective: str, ranks: int, hosts: int) -> float:
    """Returns the least that a link's rate over busbw can be, with any algorithm.

    With switches that sum (SHARP), each host sends a tensor once, however many hosts there are.
    """
    return wire_share(collective, ranks, 2 if collective == "allreduce" else hosts)


def algorithm_crossing(algorithm: Algorithm, host_of_rank: list[int]) -> float | None:
    """Returns how many tensors the busiest link carries one way, summed over an algorithm's steps.

    Returns None for an algorithm whose messages `steps.py` does not list, and for too many ranks.
    """
    name, shards = algorithm.name, algorithm.shards
    if "/" in name:  # each host sums its own first, and then acts as one rank
        name, shards, host_of_rank = name.partition("/")[2], None, sorted({*host_of_rank})
    ranks = len(host_of_rank)
    if name not in ("ring", "halving", "ps", "simple") or ranks > _MAX_RANKS_LISTED:
        return None
    count = ranks * 2**20
    carried: dict[int, Counter[tuple[str, int]]] = {}
    for rank, host in enumerate(host_of_rank):
        for number, step in enumerate(steps_of(name, rank, ranks, count, shards)):
            links = carried.setdefault(number, Counter())
            for peer, start, stop in step.sends:
                if host_of_rank[peer] != host:
                    links["out", host] += stop - start
                    links["in", host_of_rank[peer]] += stop - start
    return sum(max(links.values(), default=0) for links in carried.values()) / count
