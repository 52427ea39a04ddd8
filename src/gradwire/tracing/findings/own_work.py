"""Finds the causes in the ranks' own work: late ranks, loaders, pauses and idle GPUs."""

from collections.abc import Iterator

from gradwire.results.job import OWN_PARTS, Job, LongSteps, RankSummary
from gradwire.results.schema import Finding
from gradwire.tracing.findings.common import (
    DATA_SHARE,
    FEWEST_STEPS,
    LEAST_SECONDS,
    LONG_SHARE,
    RARE_SHARE,
    at_site,
    cost_of,
)
from gradwire.tracing.gpu_times import gpu_seconds, usual_step_seconds
from gradwire.tracing.summary import LATE_SHARE
from gradwire.units import format_seconds, name_ranks

# The share that waiting for a different rank each time may take, if the batches differ in size, may
# differ, or are equal. The noise of a shared machine alone can cost 11%.
_WAITING = {True: 0.08, None: 0.125, False: 0.2}
# Ranks that take turns at the cores are late by chance, so their shares are this many times larger.
_CROWDED = 3
_IDLE_SHARE = 0.4

_PART_NAMES = {
    "data": "its data loader",
    "compute": "its forward and backward passes",
    "optimizer": "its optimizer's step",
    "other": "code outside the data loader, the model and the optimizer",
}
_PART_FIXES = {
    "data": "Check its share of the data, its DataLoader's workers, and the disk that it reads.",
    "compute": "Check its batches' sizes, its cores or GPU, and what else runs on its host.",
    "optimizer": "Check its share of the optimizer's state, and what else runs on its host.",
    "other": "Look for work that only it does, such as logging, evaluation or saving.",
}


def _main_part(ranks: list[RankSummary]) -> str:
    """Returns the part of the step in which these ranks lose the most time when they are late."""
    return max(OWN_PARTS, key=lambda part: sum(each.late_parts.get(part, 0) for each in ranks))


def _chance(job: Job) -> float:
    """Returns how many times later than usual a rank has to be, where chance can make it late."""
    is_short = not job.on_gpu and job.measured_steps < FEWEST_STEPS
    return _CROWDED if job.crowded else 2 if is_short else 1


def stragglers(job: Job) -> list[RankSummary]:
    """Returns the ranks that are late in most steps, or else one that alone is late often."""
    least = LATE_SHARE * job.step_seconds * _chance(job)
    late = [each for each in job.ranks if each.late_seconds >= least]
    if usually := [each for each in late if each.late_steps >= 0.7 * job.measured_steps]:
        return usually
    total = sum(each.late_seconds for each in job.ranks)
    often = [each for each in late if each.late_steps >= max(0.15 * job.measured_steps, 4)]
    return [each for each in often if each.late_seconds >= 0.9 * total]


def late_ranks(job: Job) -> Iterator[Finding]:
    """Yields the ranks that the others wait for: always the same ones, or one after another."""
    # The stages of a pipeline wait for each other by design.
    if any(each.op in ("send", "recv") and each.calls_per_step >= 1 for each in job.collectives):
        return
    scale = job.step_seconds * _chance(job)
    if late := stragglers(job):
        ranks, part = [each.rank for each in late], _main_part(late)
        hosts, seconds = {each.host for each in late}, max(each.late_seconds for each in late)
        on_host = len(hosts) == 1 < len({each.host for each in job.ranks})
        yield Finding(
            id="straggler",
            ranks=tuple(ranks),
            seconds=seconds,
            message=f"The other ranks wait for {name_ranks(ranks)}"
            f"{f' on {late[0].host}' * on_host} in {max(each.late_steps for each in late):,} of "
            f"{job.measured_steps:,} steps. That costs {cost_of(seconds, job)}. "
            f"{'Each' if len(late) > 1 else 'It'} loses the time in {_PART_NAMES[part]}.",
            fix=_PART_FIXES[part],
        )
        return
    late = [each for each in job.ranks if each.late_steps >= max(0.1 * job.measured_steps, 2)]
    seconds = min(job.mean_part("waiting"), sum(each.late_seconds for each in late))
    often = sum(each.late_steps for each in late) >= 0.3 * job.measured_steps
    if len(late) < 2 or not often:
        return
    part, imbalance = _main_part(late), job.batch_imbalance
    batches_differ = None if imbalance is None else imbalance > 1.03
    if seconds < _WAITING[part == "data" or batches_differ] * scale:
        return
    message = (
        f"A different rank is late from step to step, because of {_PART_NAMES[part]}. Waiting for "
        f"the slowest costs {cost_of(seconds, job)}."
    )
    if part == "data":
        fix = "Give the DataLoader more num_workers and a larger prefetch_factor."
        yield Finding(id="slow-data", seconds=seconds, message=message, fix=fix)
    else:
        fix = "Give all ranks batches of about the same size and length in each step."
        if imbalance and batches_differ:
            message += f" A step's largest batch is {imbalance - 1:.0%} larger than their mean."
        elif imbalance:
            fix = (
                "The batches are of one size, so look for work that depends on their content, and "
                "for other load on the hosts."
            )
        yield Finding(id="uneven-work", seconds=seconds, message=message, fix=fix)


def slow_data(job: Job) -> Iterator[Finding]:
    """Yields a data loader that every rank waits for in an ordinary step."""
    rare = sum(
        each.lost_seconds for each in job.long_steps if each.part == "data" and not each.ranks
    )
    least = min(each.breakdown.get("data", 0) for each in job.ranks)
    seconds = least - rare / job.measured_steps
    if seconds >= max(DATA_SHARE * job.step_seconds, 2 * LEAST_SECONDS):
        yield Finding(
            id="slow-data",
            seconds=seconds,
            message=f"Every rank waits for its data loader, for {cost_of(seconds, job)}.",
            fix="Give the DataLoader more num_workers, or prepare the data beforehand.",
        )


def long_steps(job: Job, cause: LongSteps) -> Iterator[Finding]:
    """Yields the rare long steps of one cause, if they cost enough and are unlikely to be noise."""
    seconds, each = cause.lost_seconds / job.measured_steps, cause.lost_seconds / cause.count
    # Any part can be held up once or twice by the machine, and the longest most easily.
    recurs = cause.count >= (2 if cause.part in ("data", "other") else 4) or each >= 2
    if (
        not recurs
        or seconds < (RARE_SHARE if cause.part == "data" else LONG_SHARE) * job.step_seconds
    ):
        return
    who = name_ranks(cause.ranks) if cause.ranks else "every rank"
    message = (
        f"In {cause.count:,} of {job.measured_steps:,} steps, {who} spends about "
        f"{format_seconds(each)} longer in {_PART_NAMES.get(cause.part, 'communication')}"
        f"{at_site(cause.site)}{', while the others wait' * bool(cause.ranks)}. On average that "
        "costs "
        f"{cost_of(seconds, job)}."
    )
    if cause.part == "data":
        fix = (
            "If that is at each epoch's start, set the DataLoader's persistent_workers=True. "
            "Otherwise raise its num_workers and prefetch_factor."
        )
        yield Finding(id="slow-data", ranks=cause.ranks, seconds=seconds, message=message, fix=fix)
        return
    fixes = {
        "other": "If that is evaluation, divide it among all ranks, or do it less often. If it is "
        "a checkpoint, save in the background with torch.distributed.checkpoint.async_save.",
        "transfer": "Look for a large collective that runs only now and then, or other traffic.",
    }
    # Evaluating or saving on all ranks at once is part of a healthy job.
    is_usual = not cause.ranks and cause.part != "transfer"
    yield Finding(
        id="long-steps",
        severity="info" if is_usual else "warning",
        ranks=cause.ranks,
        seconds=seconds,
        message=message,
        fix=fixes.get(cause.part, "Look for unusually large batches, and for recompilation."),
    )


def gc_pauses(job: Job) -> Iterator[Finding]:
    most = max(each.gc_seconds for each in job.ranks)
    ranks = [each for each in job.ranks if each.gc_seconds >= most / 3]
    count = max(each.gc_pauses for each in ranks)
    if count >= 3 and job.gc_seconds >= RARE_SHARE * job.step_seconds:
        pause = max(each.gc_seconds * job.measured_steps / max(each.gc_pauses, 1) for each in ranks)
        yield Finding(
            id="gc-pauses",
            ranks=tuple(each.rank for each in ranks),
            seconds=job.gc_seconds,
            message=f"Python's garbage collector stops {name_ranks([e.rank for e in ranks])} "
            f"{count:,} times in {job.measured_steps:,} steps, for about {format_seconds(pause)} "
            f"each. That costs {cost_of(job.gc_seconds, job)}.",
            fix="Call gc.freeze() once the model and the data are loaded. Or call gc.disable(), "
            "and gc.collect() on all ranks in the same step, every few hundred steps.",
        )


def _launch_gaps(rank: RankSummary) -> float:
    """Returns for how long in a step a rank's GPU is idle, other than for data or for Gloo."""
    # NCCL waits in a kernel, which does not count as idle.
    has_nccl = (rank.device or {}).get("communication")
    explained = ["data"] if has_nccl else ["data", "transfer", "waiting"]
    return gpu_seconds(rank, "idle") - sum(rank.breakdown.get(part, 0) for part in explained)


def idle_gpus(job: Job) -> Iterator[Finding]:
    """Yields GPUs that all have nothing to do for much of the step, because of their own hosts."""
    step = min(usual_step_seconds(job) or job.step_seconds, job.step_seconds)
    # The profiler slows the host and not the kernels, so all that it adds to a step is idle time.
    seconds = min(map(_launch_gaps, job.ranks)) - (job.step_seconds - step)
    if seconds >= _IDLE_SHARE * step:
        yield Finding(
            id="idle-gpu",
            seconds=seconds,
            message=f"The GPU waits for the host to launch work for {cost_of(seconds, job, step)}. "
            "Profiling slows the host, so the GPU may wait less in a run that is not profiled.",
            fix="Use a larger batch, torch.compile or CUDA graphs, and avoid .item() in the step.",
        )
