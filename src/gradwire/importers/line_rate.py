"""Compares an imported run's bandwidth with the rate of its link, where the log allows that."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwire.comm.algorithms.traffic import (
    GPUS_PER_HOST,
    least_wire_share,
    ports_in_use,
    wire_share,
)
from gradwire.importers.plateau import VECTOR_BYTES, Plateau
from gradwire.results.environment import link_of, may_be_all_to_all
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section

NORMAL = 0.75
# Clocks and nominal rates are not exact, so a rate is impossible only beyond this much more.
IMPOSSIBLE = 1.05
# In these, one rank of a host uses the link at a time.
_ONE_RANK = ("sendrecv", "stream", "pingpong", "duplex")
_ALL_RANKS = ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce", "alltoall")


class Allowance(NamedTuple):
    """The busbw that a link allows, in bytes a second."""

    # From the ports that the run's ranks are taken to use, and from all of a host's ports.
    expected: float
    whole: float


@dataclass(frozen=True)
class Verdict:
    word: Literal["normal", "low", "impossible"]
    # The busbw that the plateau was compared with.
    allowed: float
    # What the whole link allows, if the verdict rests on the ranks using only a part of it.
    whole: float | None = None
    # If busbw is above the link's rate: the rate on the wire, had each host summed its own first.
    wire_rate: float | None = None


def allowance(section: Section) -> Allowance | None:
    """Returns what `--link` allows this run, or None if it was not given or does not apply."""
    (link, ports), row = link_of(section.result), section.timed[0]
    if not link or row.hosts == 1 or row.ranks == 1 or may_be_all_to_all(row):
        return None
    if row.benchmark in _ONE_RANK:
        link *= 2 if row.benchmark == "duplex" else 1
        # A host that runs more ranks than most hosts have GPUs leaves each rank fewer ports.
        gpus = max(GPUS_PER_HOST, row.ranks / row.hosts if row.hosts else 0)
        return Allowance(link / (ports if row.backend == "mpi" else min(ports, gpus)), link)
    if row.benchmark not in _ALL_RANKS or not row.hosts:
        return None
    each = row.ranks / row.hosts
    groups: int = row.settings.get("groups", 1)  # that ran side by side, and shared the ports
    whole = link / groups
    if row.benchmark == "alltoall":  # every rank's data crosses, where a ring enters a host once
        whole *= (row.ranks - 1) / (each * (row.ranks - each))
    return Allowance(whole * ports_in_use(ports, each * groups), whole)


def doubt_about(section: Section) -> str | None:
    """Returns why the run's figures cannot be judged by any link, if they cannot."""
    result, rows = section.result, section.result.measurements
    # An earlier release did not record which of a log's runs had crashed.
    if rows[0].settings.get("unfinished") or not (result.complete or "failures" in result.workload):
        return "the run is incomplete"
    if any(row.status == "failed" for row in rows):
        return "the run gave wrong values"
    if rows[0].settings.get("ranks_in_doubt"):
        return "the number of ranks is in doubt"
    return None


def _why_no_link(row: Measurement) -> str:
    if row.hosts == 1:
        return "this run was on one host, so --link does not apply"
    if not row.hosts:
        return "the log does not say how many hosts ran; give --hosts to judge it by --link"
    hint = "; paste the command line that names it" if row.settings.get("guessed") else ""
    return f"--link sets no bound for this collective{hint}"


def judge(section: Section, found: Plateau) -> Verdict | str:
    """Returns the verdict on a plateau, or the reason why there is none. It needs `--link`."""
    row, allows = section.timed[0], allowance(section)
    if doubt := doubt_about(section):
        return doubt
    if allows is None:
        return _why_no_link(row)
    allowed, whole = allows
    least = found.rate * least_wire_share(row.benchmark, row.ranks, row.hosts)
    if least > IMPOSSIBLE * whole:
        return Verdict("impossible", whole)
    # A sweep that falls can still be called low, if even its best size is.
    if found.peak and found.peak.rate >= NORMAL * allowed:
        return "the bandwidth has no plateau"
    if found.rate < NORMAL * allowed:
        if not (found.reached or found.peak):
            return "larger sizes may be faster"
        if found.largest % VECTOR_BYTES:
            return f"sizes that are not multiples of {VECTOR_BYTES} bytes can be slow on any link"
        return Verdict("low", allowed)
    if row.benchmark in _ONE_RANK:
        return Verdict("normal", allowed)
    if least > IMPOSSIBLE * allowed or link_of(section.result)[1] > GPUS_PER_HOST:
        # These ranks have more than a port each, so they may well have all of them.
        allowed = whole
    if found.rate < NORMAL * allowed:
        return (
            f"that is {found.rate / whole:.0%} of the whole link, and the log does not show how "
            "many of its ports these ranks can use; give only those in --link"
        )
    is_above = found.rate > allowed and least < found.rate
    wire_rate = found.rate * wire_share(row.benchmark, row.ranks, row.hosts) if is_above else None
    return Verdict("normal", allowed, whole if allowed < whole else None, wire_rate)
