"""Finds the cores that this process may use, and divides them among ranks."""

import os
from pathlib import Path

import msgspec

from gradwire.system.cgroup import cpu_quota
from gradwire.system.files import read_or_empty

_SYSTEM = Path("/sys/devices/system")


class CoreShare(msgspec.Struct, frozen=True):
    """Holds one rank's cores, and how many threads it should run on them."""

    cores: tuple[int, ...]
    threads: int


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def capacity() -> float:
    """Returns how many cores' worth of work can run at once, given the affinity and the quota."""
    return min(len(usable_cores()), cpu_quota() or float("inf"))


def _parse_core_list(text: str) -> list[int]:
    """Returns the cores in a list in the kernel's notation, such as `0-3,8`."""
    spans = [part.split("-") for part in text.split(",") if part]
    return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]


def numa_nodes(cores: list[int], system: Path = _SYSTEM) -> list[list[int]]:
    """Groups `cores` by NUMA node, with the threads of one physical core next to each other."""

    def physical_order(core: int) -> tuple[int, int]:
        siblings = read_or_empty(system / f"cpu/cpu{core}/topology/thread_siblings_list")
        return min(_parse_core_list(siblings), default=core), core

    folders = sorted(system.glob("node/node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [set(_parse_core_list(read_or_empty(f / "cpulist"))) & set(cores) for f in folders]
    if set().union(*nodes) != set(cores):
        nodes = [set(cores)]
    return [sorted(node, key=physical_order) for node in nodes if node]


def divide_cores(ranks: int, nodes: list[list[int]], quota: float | None) -> list[CoreShare]:
    """Gives each rank cores of one NUMA node, and every rank as many as the others.

    The slowest rank sets the pace, so an extra core for one of them would gain nothing.
    """
    counts = [0] * len(nodes)
    for _ in range(ranks):
        counts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (counts[n] + 1))] += 1
    per_rank = min(len(node) // count for node, count in zip(nodes, counts, strict=True) if count)
    threads = max(1, min(per_rank, int(quota / ranks)) if quota else per_rank)
    shares = []
    for node, count in zip(nodes, counts, strict=True):
        for position in range(count):
            start = position * (len(node) // count)
            # Ranks that outnumber the cores share them all; Gloo is slower there if pinned.
            cores = node[start : start + per_rank] if per_rank else node
            shares.append(CoreShare(tuple(sorted(cores)), threads))
    return shares


def threads_for_external_rank(affinities: list[list[int]]) -> int:
    """Returns how many threads this process should run where another launcher chose its cores.

    `affinities` holds the cores of every rank on this host, including this one.
    """
    own = usable_cores()
    sharing = sum(not set(own).isdisjoint(cores) for cores in affinities)
    quota = (cpu_quota() or float("inf")) / len(affinities)
    return max(1, int(min(len(own) / sharing, quota)))


def share_out(ranks: int) -> list[CoreShare]:
    """Divides this process's cores among `ranks` local ranks."""
    return divide_cores(ranks, numa_nodes(usable_cores()), cpu_quota())
