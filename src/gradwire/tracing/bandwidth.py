"""Works out the bus bandwidth of a job's collectives, and what its link would allow them."""

from gradwire.comm.algorithms.traffic import bus_factor, ports_in_use
from gradwire.results.environment import Environment
from gradwire.results.job import CollectiveSummary, Job


def bus_bytes_of(op: str, input_bytes: float, ranks: int) -> float:
    """Returns the bytes that nccl-tests' busbw counts for one rank's input to a collective."""
    # The input of these is one rank's share of the whole.
    whole = input_bytes * (ranks if op in ("allgather", "gather", "scatter") else 1)
    return whole * bus_factor(ranks, op) if ranks > 1 else 0


def bus_bytes(calls: CollectiveSummary) -> float:
    """Returns the bytes that busbw counts for these calls in a step."""
    return bus_bytes_of(calls.op, calls.bytes_per_step, calls.group_size)


def link_allowance(calls: CollectiveSummary, job: Job, machine: Environment) -> float | None:
    """Returns the busbw that the link allows these calls, if they are known to cross it."""
    is_ring = calls.op in ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce")
    if not (machine.link and job.host_count > 1 and is_ring and calls.group_size == job.world_size):
        return None
    return machine.link * ports_in_use(machine.link_ports, job.world_size / job.host_count)
