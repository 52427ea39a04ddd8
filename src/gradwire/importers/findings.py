"""Findings about imported logs."""

from collections.abc import Iterator

from gradwire.importers.line_rate import NORMAL, Verdict, judge
from gradwire.importers.plateau import plateau
from gradwire.results.environment import environment_of, link_of
from gradwire.results.schema import Result
from gradwire.results.sections import Section
from gradwire.units import counted, format_gigabytes, format_size, listed

_MOST_NAMES = 4
# Healthy sweeps dip a little where the library changes its protocol, but not to this share.
_DEEP_DIP = 0.5


def of_jobs(result: Result) -> Iterator[str]:
    """Names the runs that did not finish, and those that did not test the network."""
    yield from (f"Incomplete: {each}" for each in result.workload.get("failures", []))
    machine = environment_of(result)
    jobs = [job for job in machine.jobs if job.hosts]
    if any(job.nccl_transport == "Socket" and len(job.hosts) > 1 for job in jobs):
        yield (
            "NCCL uses sockets between these hosts: its log says `Using network Socket`. If they "
            "have RDMA ports, install libibverbs and unset NCCL_IB_DISABLE."
        )
    if not jobs or any(len(job.hosts) > 1 for job in jobs):
        return
    names = [*dict.fromkeys(job.hosts[0] for job in jobs)]
    if len(names) > 1:
        shown = listed(names[:_MOST_NAMES] + ["others"] * (len(names) > _MOST_NAMES))
        yield (
            f"The network was never tested: this log holds {len(jobs)} separate jobs, on {shown}, "
            "each with its own rank 0. Build the tests with `make MPI=1`, against the MPI that "
            "starts them."
        )
    elif machine.link_bytes_per_second:
        yield (
            f"The network was never tested: every rank was on {names[0]}, so --link says nothing "
            "about these figures. Run on two hosts or more."
        )


def of_imported(section: Section) -> Iterator[str]:
    """Says what is wrong with the bandwidth of one run."""
    found, row = plateau(section), section.timed[0]
    if found is None:
        return
    run = f"{row.benchmark} on {counted(row.ranks, 'rank')}"
    rate = f"{format_gigabytes(found.rate)} GB/s"
    # MPI on CPUs slows down on a healthy machine too, once its buffers outgrow the cache.
    may_be_cache = row.backend == "mpi" and "device" not in row.settings and row.hosts < 2
    if found.peak and not may_be_cache:
        yield (
            f"The bandwidth of {run} falls from {format_gigabytes(found.peak.rate)} GB/s at "
            f"{format_size(found.peak.size)} to {rate} at {format_size(found.largest)}, the "
            "largest size. Run it again to rule out other traffic. If it stays, look for "
            "congestion or dropped packets, and for a change of algorithm at that size."
        )
    dip = min(found.dips, key=lambda each: each.rate / each.usual, default=None)
    if dip and dip.rate < _DEEP_DIP * dip.usual:
        yield (
            f"The bandwidth of {run} dips to {format_gigabytes(dip.rate)} GB/s at "
            f"{format_size(dip.size)}, where smaller and larger sizes reach "
            f"{format_gigabytes(dip.usual)} GB/s. Run it again to rule out other traffic. If it "
            "stays, look for a change of algorithm at that size."
        )
    if found.unaligned:
        odd = found.unaligned[-1]
        yield (
            f"Sizes that are not aligned, such as {odd.size:,} bytes, get "
            f"{format_gigabytes(odd.rate)} GB/s in {run}, where aligned ones reach "
            f"{format_gigabytes(odd.usual)} GB/s. The network is not the cause of that gap. Pad "
            "such tensors to a multiple of 4 KiB."
        )
    verdict = judge(section, found) if link_of(section.result)[0] else None
    if isinstance(verdict, Verdict) and verdict.word == "impossible":
        yield (
            f"The network may not have been tested: {run} gets {rate}, which no algorithm can get "
            "from this --link."
        )
    if isinstance(verdict, Verdict) and verdict.word == "low":
        subject = "bandwidth" if found.peak else "plateau"
        yield (
            f"The {subject} of {run} is low: {rate} is {found.rate / verdict.allowed:.0%} of "
            f"the {format_gigabytes(verdict.allowed)} GB/s that the link allows, where "
            f"{NORMAL:.0%} is the least to expect. Check which transport and ports it uses "
            "(NCCL_DEBUG=INFO), and find a slow host with `gradwire doctor`."
        )
