"""Compares an imported run's bandwidth with the rate of its link, where the log allows that."""

from dataclasses import dataclass
from typing import Literal

from gradwire.comm.algorithms.traffic import GPUS_PER_HOST, least_wire_share, wire_share
from gradwire.importers.plateau import VECTOR_BYTES, Plateau
from gradwire.results.environment import link_of
from gradwire.results.link_allowance import POINT_TO_POINT, allowance
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of

# A healthy run reaches at least this share of what its link allows.
NORMAL_SHARE = 0.75
# Clocks and nominal rates are not exact, so a rate is impossible only above this multiple.
IMPOSSIBLE = 1.05


@dataclass(frozen=True)
class Verdict:
    """Says how a run's busbw compares with what its link allows. Rates are in bytes a second."""

    rating: Literal["normal", "low", "impossible"]
    # The busbw that the plateau was compared with.
    allowed: float
    # What the whole link allows, if `allowed` assumes that the ranks use only some of its ports.
    whole: float | None = None
    # Set if busbw exceeds the link's rate: what the link carried if each host reduced first.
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


def _why_link_does_not_apply(row: Measurement) -> str:
    if row.hosts == 1:
        return "this run was on one host, so --link does not apply"
    if not row.hosts:
        return "the log does not say how many hosts ran; give --hosts to judge it by --link"
    hint = "; add the command line to the log" if settings_of(row).guessed else ""
    return f"--link gives no expected rate for this collective{hint}"


def compare_with_link(section: Section, found: Plateau) -> Verdict | str:
    """Returns the verdict on a plateau, or the reason why there is none. It needs `--link`."""
    row, allows = section.timed[0], allowance(section)
    if doubt := doubt_about(section):
        return doubt
    if allows is None:
        return _why_link_does_not_apply(row)
    allowed, whole = allows
    least = found.rate * least_wire_share(row.benchmark, row.ranks, row.hosts)
    if least > IMPOSSIBLE * whole:
        return Verdict("impossible", whole)
    # A sweep that falls can still be called low, if even its best size is.
    if found.peak and found.peak.rate >= NORMAL_SHARE * allowed:
        return "it falls at the largest size"
    if found.rate < NORMAL_SHARE * allowed:
        if not (found.reached or found.peak):
            return "larger sizes may be faster"
        if found.largest % VECTOR_BYTES:
            return f"sizes that are not multiples of {VECTOR_BYTES} bytes can be slow on any link"
        return Verdict("low", allowed, whole if allowed < whole else None)
    if row.benchmark in POINT_TO_POINT:
        return Verdict("normal", allowed)
    if least > IMPOSSIBLE * allowed or link_of(section.result)[1] > GPUS_PER_HOST:
        # These ranks have more than a port each, so they may well have all of them.
        allowed = whole
    if found.rate < NORMAL_SHARE * allowed:
        return (
            f"it is {found.rate / whole:.0%} of the whole link, and the log does not show how "
            "many of its ports these ranks can use; give only those in --link"
        )
    is_above = found.rate > allowed and least < found.rate
    wire_rate = found.rate * wire_share(row.benchmark, row.ranks, row.hosts) if is_above else None
    return Verdict("normal", allowed, whole if allowed < whole else None, wire_rate)
