"""Compares an imported run's bandwidth with the rate of its link, where the log allows that."""

from dataclasses import dataclass
from typing import Literal

from gradwire.comm.algorithms.traffic import (
    GPUS_PER_HOST,
    least_wire_share,
    wire_share,
)
from gradwire.importers.plateau import VECTOR_BYTES, Plateau
from gradwire.results.environment import link_of
from gradwire.results.link_allowance import POINT_TO_POINT, allowance
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of

NORMAL = 0.75
# Clocks and nominal rates are not exact, so a rate is impossible only beyond this much more.
IMPOSSIBLE = 1.05


@dataclass(frozen=True)
class Verdict:
    word: Literal["normal", "low", "impossible"]
    # The busbw that the plateau was compared with.
    allowed: float
    # What the whole link allows, if the verdict rests on the ranks using only a part of it.
    whole: float | None = None
    # If busbw is above the link's rate: the rate on the wire, had each host summed its own first.
    wire_rate: float | None = None


def doubt_about(section: Section) -> str | None:
    """Returns why the run's figures cannot be judged by any link, if they cannot."""
    result, rows = section.result, section.result.measurements
    # An earlier release did not record which of a log's runs had crashed.
    if settings_of(rows[0]).unfinished or not (result.complete or "failures" in result.workload):
        return "the run is incomplete"
    if any(row.status == "failed" for row in rows):
        return "the run gave wrong values"
    if settings_of(rows[0]).ranks_in_doubt:
        return "the number of ranks is in doubt"
    return None


def _why_no_link(row: Measurement) -> str:
    if row.hosts == 1:
        return "this run was on one host, so --link does not apply"
    if not row.hosts:
        return "the log does not say how many hosts ran; give --hosts to judge it by --link"
    hint = "; paste the command line that names it" if settings_of(row).guessed else ""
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
    if row.benchmark in POINT_TO_POINT:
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
