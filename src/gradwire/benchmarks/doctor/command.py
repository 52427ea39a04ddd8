"""Defines the command `gradwire doctor`."""

from gradwire.harness.launching import Placement, start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags


def doctor(*, rank_flags: flags.RankFlags) -> int:
    """Check the hosts, versions and links before a job."""
    # On Ray with no --ranks, every node gets one rank, so that all of them are checked.
    placement: Placement = "SPREAD" if rank_flags.ranks else "STRICT_SPREAD"
    with start_run(rank_flags, flags.BenchFlags(), placement, mpi_by_default=False) as run:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.doctor.links import check_links
        from gradwire.benchmarks.doctor.report import REPORT, render_doctor

        with run.recording([REPORT], render_doctor):
            run.progress("starting ranks", 0)
            with run.main_pool.start() as pool:
                run.result.complete = check_links(run, pool, run.progress)
        return int(bool(faults(run.result)))


SPEC = BenchmarkSpec("doctor", doctor, "gradwire.benchmarks.doctor.report:REPORT")
