"""`gradwire doctor`."""

from gradwire.cli.flags import RankFlags
from gradwire.cli.starting import site_for


def doctor(*, given: RankFlags) -> int:
    """Check the hosts, versions and links before a job."""
    with site_for(given, ["gloo"], placement="SPREAD" if given.ranks else "STRICT_SPREAD") as site:
        from gradwire.analysis.health import faults
        from gradwire.bench.doctor import examine
        from gradwire.cli.outputs import checked_outputs
        from gradwire.cli.running import new_result, recording
        from gradwire.report.doctor import render_doctor

        (out,) = checked_outputs({"--out": given.out})
        result = new_result(site)
        with recording(result, out, render_doctor) as (save, progress):
            progress("starting ranks", 0)
            with site.home.start() as pool:
                result.complete = examine(pool, site.launch, result, save, progress)
        return int(bool(faults(result)))
