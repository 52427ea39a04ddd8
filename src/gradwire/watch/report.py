"""Shows a watched or imported job: each rank's step, the collectives, and any hang."""

from collections.abc import Callable, Iterator
from statistics import fmean

from msgspec.structs import replace
from rich.table import Table
from rich.text import Text

from gradwire.predict.gains import with_gains
from gradwire.render.charts import Bars, Chart, ChartInput, HeatMap, Lines, Point, Series
from gradwire.render.findings import findings
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, percent
from gradwire.results.environment import Environment, environment_of, ranks_and_hosts
from gradwire.results.job import (
    DEVICE_TOTALS,
    JOB_PARTS,
    CollectiveSummary,
    Job,
    RankSummary,
    Stall,
    Timeline,
)
from gradwire.results.schema import Finding, Result
from gradwire.results.sections import Section
from gradwire.tracing.bandwidth import bus_bytes, link_allowance
from gradwire.tracing.findings import job_findings
from gradwire.tracing.gpu_times import usual_step_seconds
from gradwire.units import (
    counted,
    figures,
    format_gigabytes,
    format_seconds,
    format_size,
    name_ranks,
    printable,
)

# These keep the report to one screen. The result file has every rank and every collective.
_MOST_RANKS, _MOST_COLLECTIVES = 8, 6
_TITLES = {
    "watch": "Watched job",
    "profiler": "Profiled job",
    "flight-recorder": "Flight-recorder dumps",
}
_BOUNDARY_NOTES = {
    "backward": "The job has no optimizer, so each backward pass counts as a step.",
    "collective": "The job does not train, so a step ends when the same collective comes again.",
}


def _time(seconds: float) -> str:
    return format_seconds(seconds) if seconds >= 5e-6 else "-"


def _heading(job: Job, result: Result) -> str:
    machine = environment_of(result)
    hosts = job.host_count or len(machine.hosts) * (job.source == "watch")
    place = ranks_and_hosts(job.world_size, hosts, machine)
    backend = f", over {job.backend}" * bool(job.backend)
    title = f"{_TITLES.get(job.source, 'Job')}: {place}{backend}\n"
    if job.source == "flight-recorder":
        return title
    steps = counted(job.steps, "step")
    if 0 < job.measured_steps < job.steps:
        which = (
            "that were profiled" if job.profiled and job.source == "watch" else "after the warm-up"
        )
        steps += f"; the means are of the {job.measured_steps:,} {which}"
    return f"{title}{steps}\n"


def _shown_ranks(job: Job, most: int) -> list[RankSummary]:
    """Returns all ranks, or if there are many, those that wait least and those that wait most."""
    ranks = sorted(job.ranks, key=lambda each: each.breakdown.get("waiting", 0))
    ranks = ranks[: most - 2] + ranks[most - 2 :][-2:]
    return sorted(ranks, key=lambda each: each.rank)


def _breakdown_table(job: Job) -> Table:
    titles = ["data", "compute", "exposed\ntransfer", "waiting\nfor others", "optimizer", "other"]
    table = new_table(["rank", "host", "step", *titles], left=2)
    for each in _shown_ranks(job, _MOST_RANKS):
        times = [each.step_seconds, *(each.breakdown.get(part, 0) for part in JOB_PARTS)]
        add_row(table, [str(each.rank), each.host, *map(_time, times)])
    return table


def _profile_table(job: Job) -> Table:
    """Returns each rank's device totals, and how much of its communication is waiting."""
    names = DEVICE_TOTALS if any(each.device for each in job.ranks) else ()
    titles = ["communication\nin a step", "of which\nwaiting"]
    table = new_table(
        ["rank", *(f"GPU in all:\n{name}" if name == "span" else name for name in names), *titles],
        left=1,
    )
    for each in _shown_ranks(job, _MOST_RANKS):
        whole, totals = each.communication_seconds, each.device or {}
        # A rank's own trace cannot show what it waited for.
        waiting = (
            percent(each.communication_waiting_seconds / whole)
            if whole and len(job.ranks) > 1
            else "-"
        )
        add_row(
            table,
            [
                str(each.rank),
                *(_time(totals.get(name, 0)) for name in names),
                _time(whole),
                waiting,
            ],
        )
    return table


def _collective_table(job: Job, machine: Environment) -> Table:
    def calls(each: CollectiveSummary) -> str:
        count = each.calls_per_step
        return figures(count) if count % 1 else f"{count:,.0f}"

    def size(each: CollectiveSummary) -> str:
        is_known = job.has_sizes or each.bytes_per_step
        return format_size(round(each.bytes_per_step)) if is_known else "-"

    def busbw(each: CollectiveSummary) -> float | None:
        is_large = each.small_calls_per_step < each.calls_per_step
        return (
            bus_bytes(each) / each.duration_seconds
            if is_large and each.duration_seconds > 1e-9
            else None
        )

    def of_link(each: CollectiveSummary) -> str:
        rate, allowed = busbw(each), link_allowance(each, job, machine)
        return percent(rate / allowed) if rate and allowed else "-"

    columns: dict[str, Callable[[CollectiveSummary], str]] = {
        "collective": lambda each: each.op + " (model parallel)" * (each.role == "model"),
        "line" if job.source == "watch" else "called in": lambda each: each.site,
        "ranks": lambda each: str(each.group_size),
        "calls\nper step": calls,
        "bytes\nper step": size,
    }
    if not job.has_only_launch_times:
        columns["exposed\ntransfer"] = lambda each: _time(each.transfer_seconds)
    if job.profiled:
        columns["all\ntransfer"] = lambda each: _time(each.duration_seconds)
        columns["busbw\nGB/s"] = lambda each: (
            format_gigabytes(rate) if (rate := busbw(each)) else "-"
        )
    if job.profiled and machine.link:
        columns["of the\nlink"] = of_link
    table = new_table([*columns], left=2)
    for each in job.collectives[:_MOST_COLLECTIVES]:
        add_row(table, [cell(each) for cell in columns.values()])
    return table


def render_states(stall: Stall) -> list[Part]:
    """Returns where each rank was during a hang, with the stacks of those that others wait for."""
    parts: list[Part] = []
    for state in stall.states:
        who = "each of " * (len(state.ranks) > 1) + name_ranks(state.ranks)
        lines = [f"{who}: {state.doing}", *(f"    {at}" for at in state.stack)]
        parts.append(Text("\n".join(map(printable, lines))))
    return parts


def how_it_ended(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"


def _whole_run_note(usual: float, timeline: Timeline) -> str:
    """Returns a sentence or two on the steps of the whole run, of which few were profiled."""
    note = "The profiler slows the host. Over the whole run a step usually took "
    note += format_seconds(usual)
    if timeline.steps_per_bin > 1:
        note += f", in means of {timeline.steps_per_bin:,} steps that include any long ones"
    # The host may have ended ahead of its GPU, so a mean below the usual step says nothing.
    if (mean := fmean(timeline.step_seconds)) > 1.1 * usual:
        note += (
            f". Rare long steps and saving the profiles raise the mean to {format_seconds(mean)}"
        )
    return f"{note}."


def _notes(job: Job, result: Result) -> Iterator[str]:
    machine = environment_of(result)
    if status := machine.exit_status:
        # After a stall, the status may be that of --exit-on-hang, and not the job's own.
        ending = "got no further" if job.stall and not job.stall.resumed else how_it_ended(status)
        yield f"The job {ending}. These are its steps until then."
    elif not result.complete and job.source == "watch":
        yield "The job failed, was interrupted or is still running. These are its steps so far."
    if job.measured_steps and job.has_only_launch_times:
        yield "These are the host's times, which on a GPU are those of launching work."
    if usual := usual_step_seconds(job):
        yield _whole_run_note(usual, job.timeline)
    if job.steps and job.boundary in _BOUNDARY_NOTES:
        yield _BOUNDARY_NOTES[job.boundary]
    if len(job.ranks) > _MOST_RANKS:
        yield f"Of {len(job.ranks):,} ranks, the table has those that wait least and most."
    if (more := len(job.collectives) - _MOST_COLLECTIVES) > 0:
        yield f"The result file lists {counted(more, 'more collective')}."
    if job.partial_steps and job.collectives:
        yield (
            f"Some ranks are missing in {job.partial_steps:,} of these steps. There the transfer "
            f"is an upper bound{', and busbw a lower one' * job.profiled}, as it may include "
            "waiting for those ranks."
        )
    yield from (f"With the plan, {each}." for each in machine.plan_changes)
    yield from result.workload.get("notes", [])
    if job.crowded and job.measured_steps:
        yield "The ranks have more threads than cores, so only large delays are blamed on a rank."
    for number, earlier in enumerate(result.earlier_attempts, start=1):
        step = f" of {format_seconds(earlier.step_seconds)}" * bool(earlier.step_seconds)
        yield f"Attempt {number} ended after {counted(earlier.steps, 'step')}{step}."
    if result.earlier_attempts:
        yield f"The figures above are of attempt {len(result.earlier_attempts) + 1}."


def _findings(section: Section) -> Iterator[Finding]:
    """Yields the findings of the last attempt, and then the hangs that ended earlier ones."""
    result, machine = section.result, environment_of(section.result)
    if job := result.job:
        yield from with_gains(job_findings(job, machine), job, machine)
    for number, earlier in enumerate(result.earlier_attempts, start=1):
        if earlier.stall:
            found = job_findings(earlier, machine)[0]
            yield replace(found, message=f"In attempt {number}: {found.message}")


def render_job(result: Result) -> list[Part]:
    """Returns the heading, the tables, the ranks' states during a hang, and the notes."""
    job = result.job
    if job is None:
        return [Text("Watched job\nThe result does not describe the job.")]
    parts: list[Part] = [Text(_heading(job, result))]
    if job.measured_steps:
        parts += [_breakdown_table(job), Text()]
    if job.profiled and any(each.device or each.communication_seconds for each in job.ranks):
        parts += [_profile_table(job), Text()]
    if job.collectives:
        parts += [_collective_table(job, environment_of(result)), Text()]
    parts += [*(render_states(job.stall) if job.stall else ()), *map(Text, _notes(job, result))]
    if result.complete and not findings(result, [REPORT]):
        verdict = "no rank, loader or collective holds the job up"
        if job.source == "flight-recorder":
            verdict = "no rank that has a dump is in an unfinished collective"
        elif len(job.ranks) < job.world_size:
            verdict = "no loader or collective holds up the ranks that were seen"
        parts.append(Text(f"Nothing found: {verdict}.", "bold"))
    return parts


def _charts(_: str, group: ChartInput) -> Iterator[Chart]:
    """Yields each rank's breakdown, the step time over the run, and a map of who was late when."""
    jobs = [(source, s.result.job) for source, s in group if s.result.job and s.result.job.ranks]
    bars, parts, lines = [], [], []
    for source, job in jobs:
        for each in _shown_ranks(job, max(16 // len(jobs), 4)):
            name = ", ".join(filter(None, [f"rank {each.rank}", source]))
            bars.append(Series(name, job.backend, [Point(0, each.step_seconds)]))
            parts.append([each.breakdown.get(part, 0) for part in JOB_PARTS])
        line = job.timeline
        times = enumerate(line.step_seconds)
        points = [Point(line.first_step + 1 + n * line.steps_per_bin, y) for n, y in times]
        lines += [Series(source or "mean over ranks", job.backend, points)] * bool(points)
    clock = ", on the host's clock" * any(job.has_only_launch_times for _, job in jobs)
    if bars:
        yield Bars(f"Where each rank's step goes{clock}", bars, parts)
    if lines:
        yield Lines(f"Step time over the run{clock}", ("step", "step"), ("time", "seconds"), lines)
    for source, job in jobs:
        line, names = job.timeline, [f"rank {each.rank}" for each in job.ranks]
        is_grid = [*map(len, line.lateness)] == [len(line.step_seconds)] * len(names)
        if len(names) > 1 and line.step_seconds and is_grid and not job.has_only_launch_times:
            title = ", ".join(filter(None, ["How long the others waited for each rank", source]))
            yield HeatMap(title, names, line.first_step + 1, line.steps_per_bin, line.lateness)


REPORT = ReportSpec(kind="watch", tables=render_job, charts=_charts, findings=_findings)
