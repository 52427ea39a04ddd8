"""Finds why a user's job is slow, from the summary of its steps. docs/watch.md has the rules."""

from collections.abc import Iterator
from statistics import fmean

from gradwire.results.environment import Environment
from gradwire.results.job import OWN_PARTS, CollectiveSummary, Job, LongSteps, RankSummary
from gradwire.results.schema import Finding
from gradwire.tracing.bandwidth import bus_bytes, link_allowance
from gradwire.tracing.summary import LATE_SHARE, WARM_UP_STEPS
from gradwire.tracing.trace import SMALL_BYTES
from gradwire.units import counted, format_rate, format_seconds, format_size, name_ranks

# Times are judged from this many steps after the warm-up. A profiler seldom records so many.
FEWEST_STEPS, FEWEST_PROFILED_STEPS = 8, 3
# Each is the share of the step from which a cause is reported.
_DATA, _EXPOSED, _LONG, _RARE = 0.2, 0.2, 0.1, 0.05
# The same for waiting for a different rank each time, by whether the batches differ in size, may
# differ, or are equal. The noise of a shared machine alone can cost 11%.
_WAITING = {True: 0.08, None: 0.125, False: 0.2}
# Ranks that take turns at the cores are late by chance, so their shares are this many times larger.
_CROWDED = 3
_LEAST_SECONDS = 1e-3
# This many small calls in a step are reported whatever they cost here, and this many if they cost.
_MANY_CALLS, _SEVERAL_CALLS = 20, 8
_SLOW_LINK, _IDLE = 0.5, 0.4
# Latency alone can explain a profiled call that is quicker than this.
_LEAST_JUDGED_SECONDS = 2e-3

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


def _cost(seconds: float, job: Job) -> str:
    step = job.step_seconds
    return f"{format_seconds(seconds)} of a {format_seconds(step)} step ({seconds / step:.0%})"


def _at(site: str) -> str:
    return f" at {site}" if site else ""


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


def _late_ranks(job: Job) -> Iterator[Finding]:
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
            f"{job.measured_steps:,} steps. That costs {_cost(seconds, job)}. "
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
        f"the slowest costs {_cost(seconds, job)}."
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


def _slow_data(job: Job) -> Iterator[Finding]:
    """Yields a data loader that every rank waits for in an ordinary step."""
    rare = sum(
        each.lost_seconds for each in job.long_steps if each.part == "data" and not each.ranks
    )
    least = min(each.breakdown.get("data", 0) for each in job.ranks)
    seconds = least - rare / job.measured_steps
    if seconds >= max(_DATA * job.step_seconds, 2 * _LEAST_SECONDS):
        yield Finding(
            id="slow-data",
            seconds=seconds,
            message=f"Every rank waits for its data loader, for {_cost(seconds, job)}.",
            fix="Give the DataLoader more num_workers, or prepare the data beforehand.",
        )


def _long_steps(job: Job, cause: LongSteps) -> Iterator[Finding]:
    """Yields the rare long steps of one cause, if they cost enough and are unlikely to be noise."""
    seconds, each = cause.lost_seconds / job.measured_steps, cause.lost_seconds / cause.count
    # Any part can be held up once or twice by the machine, and the longest most easily.
    recurs = cause.count >= (2 if cause.part in ("data", "other") else 4) or each >= 2
    if not recurs or seconds < (_RARE if cause.part == "data" else _LONG) * job.step_seconds:
        return
    who = name_ranks(cause.ranks) if cause.ranks else "every rank"
    message = (
        f"In {cause.count:,} of {job.measured_steps:,} steps, {who} spends about "
        f"{format_seconds(each)} longer in {_PART_NAMES.get(cause.part, 'communication')}"
        f"{_at(cause.site)}{', while the others wait' * bool(cause.ranks)}. On average that costs "
        f"{_cost(seconds, job)}."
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


def _gc_pauses(job: Job) -> Iterator[Finding]:
    most = max(each.gc_seconds for each in job.ranks)
    ranks = [each for each in job.ranks if each.gc_seconds >= most / 3]
    count = max(each.gc_pauses for each in ranks)
    if count >= 3 and job.gc_seconds >= _RARE * job.step_seconds:
        pause = max(each.gc_seconds * job.measured_steps / max(each.gc_pauses, 1) for each in ranks)
        yield Finding(
            id="gc-pauses",
            ranks=tuple(each.rank for each in ranks),
            seconds=job.gc_seconds,
            message=f"Python's garbage collector stops {name_ranks([e.rank for e in ranks])} "
            f"{count:,} times in {job.measured_steps:,} steps, for about {format_seconds(pause)} "
            f"each. That costs {_cost(job.gc_seconds, job)}.",
            fix="Call gc.freeze() once the model and the data are loaded. Or call gc.disable(), "
            "and gc.collect() on all ranks in the same step, every few hundred steps.",
        )


def _small_calls(job: Job) -> list[CollectiveSummary]:
    """Returns the user's own collectives that are mostly small, if a step has many of them."""
    own = [each for each in job.collectives if each.role == "other" and job.has_sizes]
    small = [each for each in own if each.small_calls_per_step >= 0.5 * each.calls_per_step]
    calls = sum(each.small_calls_per_step for each in small)
    costly = sum(each.transfer_seconds for each in small) >= _RARE * job.step_seconds
    return (
        small
        if calls >= (_SEVERAL_CALLS if costly and not job.has_only_launch_times else _MANY_CALLS)
        else []
    )


def _small_collectives(job: Job) -> Iterator[Finding]:
    if small := _small_calls(job):
        seconds = (
            None if job.has_only_launch_times else sum(each.transfer_seconds for each in small)
        )
        most = max(small, key=lambda each: each.small_calls_per_step)
        yield Finding(
            id="small-collectives",
            seconds=seconds,
            message=f"Each step makes {sum(each.small_calls_per_step for each in small):,.0f} "
            f"collective calls of at most {format_size(SMALL_BYTES)}, most of them {most.op}"
            f"{_at(most.site)}.{f' They take {_cost(seconds, job)}.' if seconds else ''}",
            fix="Put the values into one tensor and reduce that once, or reduce metrics only in "
            "the steps that log them.",
        )


def _gradient_sync(job: Job) -> Iterator[Finding]:
    """Yields gradients that are never exchanged, or that are exchanged for every micro-batch."""
    if job.exchanges_gradients is False and job.world_size > 1:
        yield Finding(
            id="no-gradient-sync",
            severity="error",
            message=f"The {job.world_size:,} ranks took {job.measured_steps:,} steps without "
            "exchanging gradients or weights, so each trains its own model.",
            fix="Wrap the model in DistributedDataParallel, and call the wrapper, not its .module. "
            "If you use no_sync(), leave it before the last backward pass of a step.",
        )
    has_updates = job.boundary in ("optimizer", "profiler")
    if job.reductions_per_update >= 1.5 and has_updates and job.world_size > 1:
        seconds = None if job.has_only_launch_times else job.repeated_seconds
        fix = "Run all but the last micro-batch, forward and backward, under model.no_sync()."
        if any(each.role == "fsdp" for each in job.collectives):
            fix = (
                "If memory allows, call model.set_requires_gradient_sync(False) "
                "for all but the last micro-batch."
            )
        yield Finding(
            id="missing-no-sync",
            seconds=seconds,
            message=f"The gradients are reduced {job.reductions_per_update:.3g} times for each "
            "optimizer step, where once would do."
            + (
                f" That costs {_cost(seconds, job)} here, and more on more hosts."
                if seconds
                else ""
            ),
            fix=fix,
        )


def _exposed_communication(job: Job) -> Iterator[Finding]:
    """Yields the data-parallel transfer that holds up the step, less what other findings cover."""
    covered = [*_small_calls(job), *(each for each in job.collectives if each.role == "model")]
    rest = [each for each in job.collectives if each not in covered]
    seconds = job.mean_part("transfer") - sum(each.transfer_seconds for each in covered)
    seconds -= job.repeated_seconds if job.reductions_per_update >= 1.5 else 0
    if not rest or seconds < max(_EXPOSED * job.step_seconds, _LEAST_SECONDS):
        return
    most = max(rest, key=lambda each: (each.transfer_seconds, each.bytes_per_step))
    fixes = ["a larger batch, or several micro-batches a step under no_sync()"]
    if job.host_count != 1 or job.on_gpu:
        fixes[:0] = ["DDP's bf16_compress_hook"] * (most.role == "ddp")
    elif "gloo" in job.backend and most.role != "optimizer":
        fixes.insert(0, 'the backend "gradwire" in place of "gloo" (after import gradwire.backend)')
    if most.role == "other" and most.op == "allreduce":
        fixes.insert(0, "DistributedDataParallel, which sends gradients during the backward pass")
    moved = f", which moves {format_size(round(most.bytes_per_step))} a step" * job.has_sizes
    doubt = " Some of it may be waiting for the ranks that are missing." * bool(job.partial_steps)
    yield Finding(
        id="exposed-communication",
        seconds=seconds,
        message=f"Communication that does not overlap with compute takes {_cost(seconds, job)}. "
        f"The largest share is {most.op}{_at(most.site)}{moved}.{doubt}",
        fix=f"Use {'; or '.join(fixes)}.",
    )


def _slow_link(job: Job, machine: Environment) -> Iterator[Finding]:
    """Yields a link from which the large collectives get far less than its rate.

    Without a profiler, all of their bytes are taken to have crossed it while the step waited.
    """
    large = [
        each
        for each in job.collectives
        if link_allowance(each, job, machine)
        and each.bytes_per_step >= 2**20 * each.calls_per_step
        and (
            not job.profiled or each.duration_seconds >= _LEAST_JUDGED_SECONDS * each.calls_per_step
        )
    ]
    exposed = sum(each.transfer_seconds for each in large)
    if not exposed or job.partial_steps or exposed < _LONG * job.step_seconds:
        return
    seconds = sum(each.duration_seconds for each in large) if job.profiled else exposed
    sent, link = sum(map(bus_bytes, large)), link_allowance(large[0], job, machine)
    if link and sent / seconds < _SLOW_LINK * link:
        lost = min(seconds - sent / link, exposed)
        check = "the transport in NCCL's log (NCCL_DEBUG=INFO), which `gradwire import` reads"
        if "nccl" not in job.backend:
            check = "that GLOO_SOCKET_IFNAME names the fast interface"
        yield Finding(
            id="slow-link",
            seconds=lost,
            message=f"The job gets {'at most ' * (not job.profiled)}{format_rate(sent / seconds)} "
            f"from a link of {format_rate(link)}. That costs {_cost(lost, job)}.",
            fix=f"Check {check}, and test each link with `gradwire doctor`.",
        )


def _idle_gpus(job: Job) -> Iterator[Finding]:
    """Yields GPUs that all have nothing to do for much of the step, and not for lack of data."""
    totals = [each.device for each in job.ranks if each.device and each.device.get("span")]
    share = min((each.get("idle", 0) / each["span"] for each in totals), default=0)
    seconds = share * job.step_seconds - job.mean_part("data")
    if seconds >= _IDLE * job.step_seconds:
        yield Finding(
            id="idle-gpu",
            seconds=seconds,
            message=f"The GPU waits for the host to launch work for {_cost(seconds, job)}. The "
            "profiler slows the host, so it waits less in other steps.",
            fix="Use a larger batch, torch.compile or CUDA graphs, and avoid .item() in the step.",
        )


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


def _why_times_say_nothing(job: Job) -> Finding | None:
    """Returns why the job's times cannot be judged, if they cannot."""
    bins = job.timeline.step_seconds
    fewest = FEWEST_PROFILED_STEPS if job.profiled else FEWEST_STEPS
    if job.has_only_launch_times and job.measured_steps:
        message = (
            "The job runs on GPUs, and none of their work was profiled. The host's clock shows "
            "only when work is launched, so only the findings that need no times are given."
        )
        fix = (
            "Let it run for 12 steps at least. If it uses torch.profiler itself, give those traces "
            "to `gradwire import`."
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
    elif bins and fmean(bins) < _LEAST_SECONDS / 2:
        message = "A step takes under 0.5 ms, so the recorder itself is much of its time."
        fix = "Watch the job with its real model and batch size."
    else:
        return None
    return Finding(id="inconclusive", severity="info", message=message, fix=fix)


def job_findings(job: Job, machine: Environment) -> list[Finding]:
    """Returns a hang or a mismatch first, then other errors, and then the rest by their cost."""
    found = []
    if job.measured_steps >= 2 and job.step_seconds:
        found += [*_gradient_sync(job), *_small_collectives(job)]
    if doubt := _why_times_say_nothing(job):
        found += [doubt] * (job.stall is None and job.source != "flight-recorder")
    else:
        late = [*_late_ranks(job)]
        found += [*late, *_slow_data(job), *_gc_pauses(job), *_idle_gpus(job)]
        found += [*_slow_link(job, machine), *_exposed_communication(job)]
        for cause in job.long_steps:
            if cause.count and not (late and cause.part == "compute"):  # that is lateness too
                found += _long_steps(job, cause)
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
