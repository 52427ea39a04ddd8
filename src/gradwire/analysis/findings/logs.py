"""Findings about imported logs."""

from collections.abc import Iterator

from gradwire.analysis.plateau import NORMAL, plateau
from gradwire.analysis.sections import Section
from gradwire.results.facts import environment_of
from gradwire.results.schema import Result
from gradwire.units import counted, figures, listed

_MOST_NAMES = 4


def of_jobs(result: Result) -> Iterator[str]:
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
    found, row = plateau(section), section.timed[0]
    if found and found.allowed and found.is_low:
        yield (
            f"The plateau of {row.benchmark} on {counted(row.ranks, 'rank')} is low: "
            f"{figures(found.rate / 1e9)} GB/s is {found.rate / found.allowed:.0%} of the "
            f"{figures(found.allowed / 1e9)} GB/s that the link allows, where {NORMAL:.0%} is the "
            "least to expect. Check which transport and ports it uses (NCCL_DEBUG=INFO), and find "
            "a slow host with `gradwire doctor`."
        )
