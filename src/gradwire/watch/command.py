"""Defines the command `gradwire watch` and its flags."""

import os
import shutil
import sys
import traceback
import warnings
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from gradwire.options import flags, outputs, parsing
from gradwire.system.messages import print_message
from gradwire.training.plan import Plan
from gradwire.units import link_ports, parse_duration

_NICENESS = 10


def watch(
    context: Context,
    *,
    out: flags.Out = None,
    trace_file: Annotated[
        Path | None, flags.file_option(help="Write the latest steps of all ranks, for Perfetto.")
    ] = None,
    steps: int | None = flags.count_option(
        None, max=10**12, help="End the job after N steps, without running its exit handlers."
    ),
    hang_after: float = Option(
        "120s",
        metavar="TIME",
        parser=parse_duration,
        help="Diagnose the job once it has made no progress for this long.",
    ),
    exit_on_hang: Annotated[
        bool, Option("--exit-on-hang", help="End the job then, and exit with 1.")
    ] = False,
    ranks: int | None = flags.count_option(
        None,
        max=parsing.MOST_LOCAL_RANKS,
        help="Start the command N times, with torchrun's variables.",
    ),
    emulate_hosts: str | None = Option(
        None,
        metavar="N",
        help="Start it on N emulated hosts. A list such as 3,1 gives their ranks.",
    ),
    link: str | None = Option(
        None,
        metavar="RATE",
        help="Each host's link has this rate, such as 10gbit. An emulated link is limited to it, "
        "and a list gives each host's. A real one is judged against it.",
    ),
    plan: Annotated[
        Path | None,
        flags.file_option(help="Give the job's DDP this plan's backend, buckets and wire type."),
    ] = None,
) -> int:
    """Diagnose your own job, unchanged: why it is slow, or why it hangs.

    Put `gradwire watch --` in front of the command that starts the job, on every host. The job runs
    as it would otherwise, and the report follows on standard error.
    """
    from gradwire.launch.local.emulation import find_tool
    from gradwire.launch.local.supervisor import make_private_folder
    from gradwire.system.machine import describe_machine
    from gradwire.watch.applied_plan import AppliedPlan, check_applies
    from gradwire.watch.collector import Collector
    from gradwire.watch.job_process import JobProcess, exit_like, job_environment
    from gradwire.watch.launcher import Layout, launcher_command
    from gradwire.watch.local_ranks import LocalRanks
    from gradwire.watch.outputs import Outputs, show_stall
    from gradwire.watch.session import Session

    command, (hosts, rates) = context.args, parsing.hosts_and_links(ranks, emulate_hosts, link)
    written = {"--out": out, "--trace-file": trace_file}
    out, trace_file = outputs.checked_outputs(written, inputs=[plan] if plan else [])
    if loaded := plan and Plan.load(plan):
        check_applies(loaded)
    files = Outputs(out, trace_file)
    parsing.check_command(command, "watch")
    environment: dict[str, Any] = {"started": datetime.now(UTC).isoformat(timespec="seconds")}
    environment |= describe_machine() | {"link_ports": link_ports(link or "")}
    if len(hosts) > 1:
        find_tool("ip"), find_tool("tc")
        environment["emulated"] = {"ranks": [*hosts], "link_bytes_per_second": [*rates]}
    elif rates:
        environment["link_bytes_per_second"] = rates[0]
    with ExitStack() as stack:
        folder = make_private_folder()
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        local = stack.enter_context(closing(LocalRanks(folder, hang_after)))
        started = launcher_command(Layout(hosts, rates), command) if hosts else command
        applied = AppliedPlan(loaded, folder) if loaded else None
        variables = job_environment(folder, steps) | (applied.variables if applied else {})
        if applied:
            environment["plan_changes"] = applied.changes
        job = stack.enter_context(closing(JobProcess(started, variables)))
        # Where the ranks fill all cores, the analysis should use the moments that they idle.
        os.nice(_NICENESS)
        session: Session = Session(
            job=job,
            local=local,
            collector=Collector(environment),
            hang_after=hang_after,
            exit_on_hang=exit_on_hang,
            spans_hosts=not hosts,
            save=lambda: files.save_so_far(session),
            show_stall=show_stall,
            plan=applied,
        )
        status = None
        try:
            status = session.run()
            if not (applied and applied.refusal):
                files.finish(session, status, command)
        except Exception as error:
            # A fault of ours must not end the job, nor change its exit status.
            warnings.warn(f"the job is no longer watched: {error!r}", stacklevel=1)
            if sys.flags.dev_mode:
                traceback.print_exc()
            local.close()
            status = job.wait() if status is None else status
    if applied and applied.refusal:
        raise applied.error()
    if applied and not applied.changes:
        print_message("the plan changed nothing in this job")
    exit_like(status)
