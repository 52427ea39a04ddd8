"""Finds the problems in an imported run: drops in bandwidth, slow sizes and a slow link."""

from collections.abc import Iterator

from gradwire.importers.line_rate import NORMAL_SHARE, Verdict, compare_with_link
from gradwire.importers.plateau import plateau
from gradwire.results.environment import link_of
from gradwire.results.schema import Finding
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_gigabytes, format_size

# Healthy sweeps dip a little where the library changes its protocol, but not to this share.
_DEEP_DIP = 0.5


def log_findings(section: Section) -> Iterator[Finding]:
    """Yields what is wrong with the bandwidth of one run."""
    if (found := plateau(section)) is None:
        return
    row = section.timed[0]
    run = f"{row.benchmark} on {counted(row.ranks, 'rank')}"
    rate = f"{format_gigabytes(found.rate)} GB/s"
    # MPI on CPUs slows down on a healthy machine too, once its buffers outgrow the cache.
    may_be_cache = row.backend == "mpi" and not settings_of(row).device and row.hosts < 2
    if found.peak and not may_be_cache:
        yield Finding(
            id="bandwidth-drop",
            message=f"The bandwidth of {run} falls from {format_gigabytes(found.peak.rate)} GB/s "
            f"at {format_size(found.peak.size)} to {rate} at {format_size(found.largest)}, the "
            "largest size.",
            fix="Run it again to rule out other traffic. If it stays, look for congestion or "
            "dropped packets, and for a change of algorithm at that size.",
        )
    dip = min(found.dips, key=lambda each: each.rate / each.usual, default=None)
    if dip and dip.rate < _DEEP_DIP * dip.usual:
        yield Finding(
            id="bandwidth-drop",
            message=f"The bandwidth of {run} dips to {format_gigabytes(dip.rate)} GB/s at "
            f"{format_size(dip.size)}, where smaller and larger sizes reach "
            f"{format_gigabytes(dip.usual)} GB/s.",
            fix="Run it again to rule out other traffic. If it stays, look for a change of "
            "algorithm at that size.",
        )
    if found.unaligned:
        odd = found.unaligned[-1]
        yield Finding(
            id="unaligned-sizes",
            message=f"Sizes that are not aligned, such as {odd.size:,} bytes, get "
            f"{format_gigabytes(odd.rate)} GB/s in {run}, where aligned ones reach "
            f"{format_gigabytes(odd.usual)} GB/s. The network is not the cause of that gap.",
            fix="Pad such tensors to a multiple of 4 KiB.",
        )
    verdict = compare_with_link(section, found) if link_of(section.result)[0] else None
    if isinstance(verdict, Verdict) and verdict.rating == "impossible":
        yield Finding(
            id="network-not-tested",
            message=f"The network may not have been tested: {run} gets {rate}, which no algorithm "
            "can get from this --link.",
            fix="Check --link, and that the ranks' traffic really crosses it.",
        )
    if isinstance(verdict, Verdict) and verdict.rating == "low":
        yield Finding(
            id="slow-link",
            message=f"The bandwidth of {run} is low: {rate} is {found.rate / verdict.allowed:.0%} "
            f"of the {format_gigabytes(verdict.allowed)} GB/s that the link allows, and a healthy "
            f"link reaches at least {NORMAL_SHARE:.0%}.",
            fix="Check which transport and ports it uses (NCCL_DEBUG=INFO), and find a slow host "
            "with `gradwire doctor`.",
        )
