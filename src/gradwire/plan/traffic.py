"""How many bytes a collective has to move, as multiples of the tensor."""

_SPLIT = ("allgather", "reduce_scatter", "alltoall", "gather", "scatter")


def bus_factor(ranks: int, collective: str = "allreduce") -> float:
    """What each rank sends at best: nccl-tests' busbw / algbw. The same holds for hosts."""
    if collective == "allreduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in _SPLIT else 1


def crossing_factor(strategy: str, backend: str, ranks: int, hosts: int) -> float:
    """What the busiest host's link carries one way, for one copy of the gradients.

    A ring over all ranks enters each host once, but with more pieces than one over hosts.
    """
    if hosts < 2:
        return 0
    if strategy == "simple":  # all come to rank 0, and only then go back
        return 2 * (ranks - ranks / hosts)
    return bus_factor(hosts if backend == "gradwire" else ranks)


def ports_in_use(ports: int, ranks_per_host: float) -> float:
    """As a share of a host's. Each rank drives at most one."""
    return min(1, ranks_per_host / ports)
