"""`gradwire doctor`."""

from gradwire.harness.launching import site_for
from gradwire.options.flags import RankFlags


def doctor(*, given: RankFlags) -> int:
    """Check the hosts, versions and links before a job."""
    with site_for(given, ["gloo"], placement="SPREAD" if given.ranks else "STRICT_SPREAD") as site:
        from gradwire.benchmarks.doctor.findings import faults
        from gradwire.benchmarks.doctor.links import examine
        from gradwire.benchmarks.doctor.report import render_doctor
        from gradwire.harness.run import new_result, recording
        from gradwire.options.outputs import checked_outputs

        (out,) = checked_outputs({"--out": given.out})
        result = new_result(site)
        with recording(result, out, render_doctor) as (save, progress):
            progress("starting ranks", 0)
            with site.home.start() as pool:
                result.complete = examine(pool, site.launch, result, save, progress)
        return int(bool(faults(result)))
