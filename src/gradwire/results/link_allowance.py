"""Computes the busbw that a link of a given rate allows an imported run."""

from typing import NamedTuple

from gradwire.comm.algorithms.traffic import GPUS_PER_HOST, ports_in_use
from gradwire.results.environment import link_of
from gradwire.results.sections import Section
from gradwire.results.settings import may_be_all_to_all, settings_of

# In these, one rank of a host uses the link at a time.
POINT_TO_POINT = ("sendrecv", "stream", "pingpong", "duplex")
_ALL_RANKS = ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce", "alltoall")


class Allowance(NamedTuple):
    """Holds the busbw that a link allows, in bytes a second."""

    # From the ports that the run's ranks are taken to use, and from all of a host's ports.
    expected: float
    whole: float


def allowance(section: Section) -> Allowance | None:
    """Returns what `--link` allows this run, or None if it was not given or does not apply."""
    (link, ports), row = link_of(section.result), section.timed[0]
    if not link or row.hosts == 1 or row.ranks == 1 or may_be_all_to_all(row):
        return None
    if row.benchmark in POINT_TO_POINT:
        link *= 2 if row.benchmark == "duplex" else 1
        # A host that runs more ranks than most hosts have GPUs leaves each rank fewer ports.
        gpus = max(GPUS_PER_HOST, row.ranks / row.hosts if row.hosts else 0)
        return Allowance(link / (ports if row.backend == "mpi" else min(ports, gpus)), link)
    if row.benchmark not in _ALL_RANKS or not row.hosts:
        return None
    per_host = row.ranks / row.hosts
    groups = settings_of(row).groups  # these ran side by side, and shared the ports
    whole = link / groups
    if row.benchmark == "alltoall":  # every rank's data crosses, where a ring enters a host once
        whole *= (row.ranks - 1) / (per_host * (row.ranks - per_host))
    return Allowance(whole * ports_in_use(ports, per_host * groups), whole)
