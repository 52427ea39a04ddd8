"""Defines the command `gradwire doctor`."""

from gradwire.harness.launching import Placement, open_launcher
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, outputs


def doctor(*, rank_flags: flags.RankFlags) -> int:
    """Check the hosts, versions and links before a job."""
    # On Ray with no --ranks, every node gets one rank, so that all of them are checked.
    placement: Placement = "SPREAD" if rank_flags.ranks else "STRICT_SPREAD"
    with open_launcher(rank_flags, ["gloo"], placement=placement) as context:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.doctor.links import examine
        from gradwire.benchmarks.doctor.report import REPORT, render_doctor
        from gradwire.harness.run import new_result, recording

        (out,) = outputs.checked_outputs({"--out": rank_flags.out})
        result = new_result(context)
        with recording(result, out, [REPORT], render_doctor) as (save, progress):
            progress("starting ranks", 0)
            with context.home.start() as pool:
                result.complete = examine(pool, context.launch, result, save, progress)
        return int(bool(faults(result)))


SPEC = BenchmarkSpec("doctor", doctor, "gradwire.benchmarks.doctor.report:REPORT")
