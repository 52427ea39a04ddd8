"""Puts the traces of a job's ranks together, and says what they do not show."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from gradwire.comm.algorithms.traffic import GPUS_PER_HOST
from gradwire.errors import UsageError
from gradwire.importers.profiler.steps import RankTrace, keep_sends_apart
from gradwire.results.job import Job
from gradwire.results.schema import Result
from gradwire.tracing.findings.common import FEWEST_PROFILED_STEPS
from gradwire.tracing.summary import WARM_UP_STEPS, JobSummary
from gradwire.tracing.trace import StepTrace
from gradwire.units import counted, name_ranks

_MOST_RANKS = 10**6
_BOUNDARY_NOTES = {
    "optimizer": "The trace has no step marks, so each optimizer step ends a step.",
    "trace": "The trace has no step marks and no optimizer, so all of it counts as one step.",
}


def _by_rank(traces: list[RankTrace], notes: list[str]) -> dict[int, list[RankTrace]]:
    """Returns each rank's traces. One that does not say its rank gets it from its file's name."""
    found: defaultdict[int, list[RankTrace]] = defaultdict(list)
    guesses = []
    for trace in sorted(traces, key=lambda each: each.distributed.rank is None):
        if (rank := trace.distributed.rank) is None:
            named = re.search(r"(?i)(?:rank|worker)[-_ ]?(\d{1,6})", Path(trace.name).name)
            rank = int(named[1]) if named else max(found, default=-1) + 1
            guesses.append(f"{Path(trace.name).name} is shown as rank {rank}")
        found[rank].append(trace)
    if guesses:
        notes.append(
            "The rank is unknown, so "
            f"{', '.join(guesses[:4])}{', and so on' * (len(guesses) > 4)}. "
            "torch.profiler.profile records it, if it starts after init_process_group."
        )
    return dict(sorted(found.items()))


def _world_size(traces: list[RankTrace], ranks: list[int], given: int | None) -> int:
    sizes = {
        each.distributed.world_size: each.name for each in traces if each.distributed.world_size
    }
    if len(sizes) > 1:
        (a, first), (b, second) = [*sizes.items()][:2]
        raise UsageError(
            f"{first} is of a job of {counted(a, 'rank')}, and {second} of one of {b:,}; give the "
            "traces of one job"
        )
    size = next(iter(sizes), None) or given or max(ranks) + 1
    if not max(ranks) < size <= _MOST_RANKS:
        raise UsageError(
            f"{traces[0].name}: rank {max(ranks)} cannot be in a job of {counted(size, 'rank')}; "
            "check the files and --ranks"
        )
    return size


def _steps_by_number(ranks: dict[int, list[RankTrace]]) -> dict[int, list[StepTrace]]:
    """Returns each step on all ranks that have it. A rank may have several traces of one run."""
    steps: defaultdict[int, list[StepTrace]] = defaultdict(list)
    for rank, traces in ranks.items():
        files: dict[int, str] = {}
        for trace in traces:
            for step in trace.steps:
                if step.step in files:
                    raise UsageError(
                        f"{files[step.step]} and {trace.name} both have step {step.step} of rank "
                        f"{rank}, so they are copies or of different runs; give those of one run"
                    )
                files[step.step], step.rank = trace.name, rank
                steps[step.step].append(step)
    return dict(sorted(steps.items()))


def _has_unnamed_groups(job: Job, traces: list[RankTrace]) -> bool:
    """Returns whether the job has smaller groups, and some call does not say which it used."""
    sizes = (group.get("pg_size") for each in traces for group in each.distributed.pg_config)
    has_subgroups = any(size != job.world_size for size in sizes)
    return has_subgroups and not all(size for each in traces for size in each.group_sizes.values())


def _calls_differ(ranks: list[StepTrace]) -> bool:
    """Returns whether the ranks make different collective calls in a step."""
    calls = (
        {c.group for c in each.collectives if "|send|" not in c.group and "|recv|" not in c.group}
        for each in ranks
    )
    return len({*map(frozenset, calls)}) > 1


def _notes_on_missing_data(job: Job, traces: list[RankTrace]) -> Iterator[str]:
    """Yields what could not be worked out, each with what would supply it."""
    if job.boundary in _BOUNDARY_NOTES:
        yield f"{_BOUNDARY_NOTES[job.boundary]} Give the profiler a schedule, and call prof.step()."
    if job.world_size > len(job.ranks) and job.collectives:
        yield (
            f"There {'are traces' if len(job.ranks) > 1 else 'is a trace'} of only "
            f"{name_ranks([each.rank for each in job.ranks])}. Profile every rank to tell all of "
            "the waiting from the transfer."
        )
    if not job.has_sizes:
        yield "Some collectives have no size, and so no bandwidth. Profile with record_shapes=True."
    if not all(each.has_operators for each in traces):
        yield (
            "The trace has no operators, so the parts of a step cannot be told apart. Add "
            "ProfilerActivity.CPU to the profiler's activities."
        )
    if _has_unnamed_groups(job, traces):
        yield (
            "The job has several process groups, and the trace does not say which one a collective "
            "used. Each is taken to be of all ranks, so its bandwidth may be wrong."
        )
    if job.world_size > 1 and not job.collectives:
        yield "The steps have no collectives of torch.distributed."


def _hosts(job: Job, given: int | None, has_link: bool, notes: list[str]) -> int:
    """Returns the number of hosts, if the ranks' names for them do not show it."""
    if given and given > job.world_size:
        raise UsageError(f"{job.world_size} ranks cannot be on {given} hosts; correct --hosts")
    if given or job.host_count:
        return given or 0
    if job.on_gpu and job.world_size > GPUS_PER_HOST:
        notes.append(f"Each host is taken to have {GPUS_PER_HOST} ranks. If not, give --hosts.")
        return math.ceil(job.world_size / GPUS_PER_HOST)
    if has_link:
        notes.append("The traces do not say how many hosts ran; give --hosts to judge by --link.")
    return 0


def job_from_traces(
    traces: list[RankTrace], world_size: int | None, hosts: int | None, has_link: bool
) -> Result:
    """Returns the result for these traces. `world_size` and `hosts` are what the user gave."""
    notes: list[str] = []
    ranks = _by_rank(traces, notes)
    size, steps = _world_size(traces, [*ranks], world_size), _steps_by_number(ranks)
    if not (world_size or any(each.distributed.world_size for each in traces)):
        notes.append(
            f"The job is taken to have {counted(size, 'rank')}. If it has more, give --ranks."
        )
    sizes = {group: count for each in traces for group, count in each.group_sizes.items()}
    # The job's very first steps are left out, if the trace has enough others.
    has_warm_up = sum(number >= WARM_UP_STEPS for number in steps) >= FEWEST_PROFILED_STEPS
    summary = JobSummary(
        size, lambda group: sizes.get(group, 2) or size, WARM_UP_STEPS * has_warm_up
    )
    for step in steps.values():
        for each in step:
            keep_sends_apart(each)
        summary.add(step)
    job = summary.as_job("profiler", {rank: own[0].host for rank, own in ranks.items()})
    for each_rank in job.ranks:
        totals = Counter[str]()
        for trace in ranks[each_rank.rank]:
            totals.update(trace.device or {})
        each_rank.device = dict(totals) or None
    job.steps, job.boundary = len(steps), traces[0].boundary
    job.backend = max(each.distributed.backend for each in traces)
    job.profiled = not any(each.lacks_device for each in traces)
    job.on_gpu = not job.profiled or any(each.device for each in traces)
    job.has_sizes = all(each.has_sizes for each in traces)
    job.unmatched = _has_unnamed_groups(job, traces) and any(map(_calls_differ, steps.values()))
    job.hosts = _hosts(job, hosts, has_link, notes)
    # A profiler's step may be one micro-batch, or hold several updates of an unknown optimizer.
    if not all(any(p.kind == "optimizer" for p in step[0].phases) for step in steps.values()):
        job.reductions_per_update, job.exchanges_gradients = 0, job.exchanges_gradients or None
    if not job.exchanges_gradients and (job.collectives or not job.backend):
        job.exchanges_gradients = None
    is_timed = job.profiled and all(each.has_operators for each in traces)
    if job.unmatched or not (job.has_sizes and is_timed):
        job.replay = []
    return Result(
        complete=True,
        environment={"hosts": [*dict.fromkeys(filter(None, (each.host for each in job.ranks)))]},
        workload={"notes": [*notes, *_notes_on_missing_data(job, traces)]},
        measurements=[],
        job=job,
    )
