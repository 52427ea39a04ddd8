"""Finds why a user's job is slow, from the summary of its steps. docs/watch.md has the rules."""

from statistics import fmean

from gradwire.results.environment import Environment
from gradwire.results.job import Job
from gradwire.results.schema import Finding
from gradwire.tracing.findings.common import (
    FEWEST_PROFILED_STEPS,
    FEWEST_STEPS,
    LEAST_SECONDS,
)
from gradwire.tracing.findings.communication import (
    exposed_communication,
    gradient_sync,
    slow_link,
    small_collectives,
)
from gradwire.tracing.findings.own_work import (
    gc_pauses,
    idle_gpus,
    late_ranks,
    long_steps,
    slow_data,
)
from gradwire.tracing.summary import WARM_UP_STEPS
from gradwire.units import counted


def _too_few_profiled_steps(job: Job) -> tuple[str, str]:
    """Returns what a trace of one or two steps does show, and how to get more steps."""
    message = f"The trace has {counted(job.measured_steps, 'step')}, too few to blame a rank."
    most = max(job.ranks, key=lambda each: each.communication_waiting_seconds, default=None)
    if most and most.communication_waiting_seconds > 0.75 * most.communication_seconds:
        share = most.communication_waiting_seconds / most.communication_seconds
        message += (
            f" {share:.0%} of rank {most.rank}'s communication is waiting for other ranks, which "
            "a faster network would not shorten."
        )
    return message, "Profile with schedule(wait=5, warmup=2, active=10), and call prof.step()."


def _why_times_say_nothing(job: Job, machine: Environment) -> Finding | None:
    """Returns why the job's times cannot be judged, if they cannot."""
    bins = job.timeline.step_seconds
    fewest = FEWEST_PROFILED_STEPS if job.profiled else FEWEST_STEPS
    if job.has_only_launch_times and job.measured_steps:
        message = (
            "The job runs on GPUs, and not all of them were profiled. The host's clock shows "
            "only when work is launched, so only the findings that need no times are given."
        )
        fix = (
            "If the run was short, let it take 50 steps. CUDA graphs, Gradwire's optimizer and "
            "another profiler each turn the profiles off. If the job uses torch.profiler, give its "
            "traces to `gradwire import`."
            if job.source == "watch"
            else "Add ProfilerActivity.CUDA to the profiler's activities."
        )
    elif job.unmatched:
        message = (
            "The ranks make different calls, and the trace does not name their groups, so waiting "
            "cannot be told from transfer."
        )
        fix = "Run the job under `gradwire watch`, which knows each call's group."
    elif job.source == "profiler" and job.measured_steps < fewest:
        message, fix = _too_few_profiled_steps(job)
    elif job.measured_steps < fewest or not job.step_seconds:
        message = f"The job took {counted(job.steps, 'step')}, which is too few to judge its speed."
        fix = f"Let it run for {WARM_UP_STEPS + FEWEST_STEPS} steps at least, and better for 50."
        if machine.exit_status and not job.measured_steps:
            fix = "If it failed, see its own output for why."
    elif bins and fmean(bins) < LEAST_SECONDS / 2:
        message = "A step takes under 0.5 ms, so the recorder itself is much of its time."
        fix = "Watch the job with its real model and batch size."
    else:
        return None
    return Finding(id="inconclusive", severity="info", message=message, fix=fix)


def job_findings(job: Job, machine: Environment) -> list[Finding]:
    """Returns a hang or a mismatch first, then other errors, and then the rest by their cost."""
    found = []
    if job.measured_steps >= 2 and job.step_seconds:
        found += [*gradient_sync(job), *small_collectives(job)]
    if doubt := _why_times_say_nothing(job, machine):
        found += [doubt] * (job.stall is None and job.source != "flight-recorder")
    else:
        late = [*late_ranks(job)]
        found += [*late, *slow_data(job), *gc_pauses(job), *idle_gpus(job)]
        found += [*slow_link(job, machine), *exposed_communication(job)]
        for cause in job.long_steps:
            if cause.count and not (late and cause.part == "compute"):  # that is lateness too
                found += long_steps(job, cause)
    order = ("error", "warning", "info")
    found.sort(key=lambda each: (order.index(each.severity), -(each.seconds or 0)))
    if stall := job.stall:
        finding = Finding(
            id="mismatch" if stall.is_mismatch else "hang",
            severity="warning" if stall.resumed else "error",
            ranks=stall.at_fault,
            message=stall.message,
            fix=stall.fix,
        )
        found.insert(0, finding)
    return found
