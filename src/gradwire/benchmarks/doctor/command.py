"""`gradwire doctor`."""

from gradwire.harness.launching import open_launcher
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options.flags import RankFlags


def doctor(*, given: RankFlags) -> int:
    """Check the hosts, versions and links before a job."""
    with open_launcher(
        given, ["gloo"], placement="SPREAD" if given.ranks else "STRICT_SPREAD"
    ) as context:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.doctor.links import examine
        from gradwire.benchmarks.doctor.report import REPORT, render_doctor
        from gradwire.harness.run import new_result, recording
        from gradwire.options.outputs import checked_outputs

        (out,) = checked_outputs({"--out": given.out})
        result = new_result(context)
        with recording(result, out, [REPORT], render_doctor) as (save, progress):
            progress("starting ranks", 0)
            with context.home.start() as pool:
                result.complete = examine(pool, context.launch, result, save, progress)
        return int(bool(faults(result)))


SPEC = BenchmarkSpec("doctor", doctor, "gradwire.benchmarks.doctor.report:REPORT")
