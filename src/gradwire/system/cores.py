"""Which cores this process may use, and how to share them out."""

import os
from pathlib import Path

import msgspec

from gradwire.system.cgroup import cpu_quota, read

_SYSTEM = Path("/sys/devices/system")


class Share(msgspec.Struct, frozen=True):
    """One rank's cores, and how many threads it should run on them."""

    cores: tuple[int, ...]
    threads: int


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def capacity() -> float:
    """How many cores' worth of work can run at once: the smaller of affinity and quota."""
    return min(len(usable_cores()), cpu_quota() or float("inf"))


def _core_list(text: str) -> list[int]:
    """The kernel's `0-3,8` notation."""
    spans = [part.split("-") for part in text.split(",") if part]
    return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]


def numa_nodes(cores: list[int], system: Path = _SYSTEM) -> list[list[int]]:
    """`cores` by NUMA node, with the threads of one physical core next to each other."""

    def physical(core: int) -> tuple[int, int]:
        siblings = read(system / f"cpu/cpu{core}/topology/thread_siblings_list")
        return min(_core_list(siblings), default=core), core

    folders = sorted(system.glob("node/node[0-9]*"), key=lambda folder: int(folder.name[4:]))
    nodes = [set(_core_list(read(folder / "cpulist"))) & set(cores) for folder in folders]
    if set().union(*nodes) != set(cores):
        nodes = [set(cores)]
    return [sorted(node, key=physical) for node in nodes if node]


def divide(ranks: int, nodes: list[list[int]], quota: float | None) -> list[Share]:
    """Gives each rank cores of one node, and every rank as many as the others.

    The slowest rank sets the pace, so an extra core for one of them would gain nothing.
    """
    counts = [0] * len(nodes)
    for _ in range(ranks):
        counts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (counts[n] + 1))] += 1
    each = min(len(node) // count for node, count in zip(nodes, counts, strict=True) if count)
    threads = max(1, min(each, int(quota / ranks)) if quota else each)
    shares = []
    for node, count in zip(nodes, counts, strict=True):
        for place in range(count):
            start = place * (len(node) // count)
            # Ranks that outnumber the cores share them all; Gloo is slower there if pinned.
            cores = node[start : start + each] if each else node
            shares.append(Share(tuple(sorted(cores)), threads))
    return shares


def threads_among(affinities: list[list[int]]) -> int:
    """This process's threads, where another launcher placed it among ranks with these cores."""
    own = usable_cores()
    sharing = sum(not set(own).isdisjoint(cores) for cores in affinities)
    quota = (cpu_quota() or float("inf")) / len(affinities)
    return max(1, int(min(len(own) / sharing, quota)))


def share_out(ranks: int) -> list[Share]:
    return divide(ranks, numa_nodes(usable_cores()), cpu_quota())
