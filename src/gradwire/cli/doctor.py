"""`gradwire doctor`."""

from gradwire.cli import flags
from gradwire.cli.starting import RankFlags, site_for


def doctor(
    ranks: flags.Ranks = None,
    threads: flags.Threads = None,
    device: flags.Device = flags.DeviceKind.cpu,
    launcher: flags.Launcher = None,
    ray_address: flags.RayAddress = None,
    emulate_hosts: flags.EmulateHosts = None,
    link: flags.Link = None,
    timeout: flags.Timeout = "120s",
    out: flags.Out = None,
    verbose: flags.Verbose = False,
) -> int:
    """Check the hosts, versions and links before a job."""
    given = RankFlags(
        ranks=ranks,
        threads=threads,
        device=device,
        launcher=launcher,
        ray_address=ray_address,
        emulate_hosts=emulate_hosts,
        link=link,
        timeout=timeout,
        verbose=verbose,
        spread=True,
    )
    with site_for(given, backends=["gloo"]) as site:
        from gradwire.analysis.health import faults
        from gradwire.bench.doctor import examine
        from gradwire.cli.outputs import checked_outputs
        from gradwire.cli.running import new_result, progress_bar, show
        from gradwire.report.doctor import render_doctor
        from gradwire.results.files import save_json

        (out,) = checked_outputs({"--out": out})
        result = new_result(site)
        with progress_bar() as progress:
            progress("starting ranks", 0)
            with site.home.start() as pool:
                examine(pool, site.launch, result, progress)
        show(render_doctor(result))
        if out:
            save_json(result, out)
        return int(bool(faults(result)))
