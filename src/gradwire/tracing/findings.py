"""Finds why a user's job is slow, from the summary of its steps. docs/watch.md has the rules."""

from collections.abc import Iterator
from statistics import fmean

from gradwire.comm.algorithms.traffic import bus_factor, ports_in_use
from gradwire.results.environment import Environment
from gradwire.results.job import OWN_PARTS, CollectiveSummary, Job, LongSteps, RankSummary
from gradwire.results.schema import Finding
from gradwire.tracing.summary import LATE_SHARE, SMALL_BYTES, WARM_UP_STEPS
from gradwire.units import counted, format_rate, format_seconds, format_size, name_ranks

# Times are judged from this many steps after the warm-up.
FEWEST_STEPS = 8
# Each is the share of the step from which a cause is reported.
_DATA, _EXPOSED, _WAITING, _LONG, _RARE = 0.2, 0.2, 0.08, 0.1, 0.05
# Ranks that take turns at the cores are late by chance, so their shares are this many times larger.
_CROWDED = 3
_LEAST_SECONDS = 1e-3
# This many small calls in a step are reported whatever they cost here, and this many if they cost.
_MANY_CALLS, _SEVERAL_CALLS = 20, 8
_SLOW_LINK = 0.5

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


def _stragglers(job: Job, least: float) -> list[RankSummary]:
    """Returns the ranks that are late in most steps, or else one that alone is late often."""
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
    scale = job.step_seconds * (_CROWDED if job.crowded else 1)
    if late := _stragglers(job, LATE_SHARE * scale):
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
    if len(late) < 2 or not often or seconds < _WAITING * scale:
        return
    part = _main_part(late)
    message = (
        f"A different rank is late from step to step, because of {_PART_NAMES[part]}. Waiting for "
        f"the slowest costs {_cost(seconds, job)}."
    )
    if part == "data":
        fix = "Give the DataLoader more num_workers and a larger prefetch_factor."
        yield Finding(id="slow-data", seconds=seconds, message=message, fix=fix)
    else:
        fix = "Give all ranks batches of about the same size and length in each step."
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
    own = [each for each in job.collectives if each.role == "other"]
    small = [each for each in own if each.small_calls_per_step >= 0.5 * each.calls_per_step]
    calls = sum(each.small_calls_per_step for each in small)
    costly = sum(each.transfer_seconds for each in small) >= _RARE * job.step_seconds
    return small if calls >= (_SEVERAL_CALLS if costly and not job.on_gpu else _MANY_CALLS) else []


def _small_collectives(job: Job) -> Iterator[Finding]:
    if small := _small_calls(job):
        seconds = None if job.on_gpu else sum(each.transfer_seconds for each in small)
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
    if job.reductions_per_update >= 1.5 and job.boundary == "optimizer" and job.world_size > 1:
        seconds = None if job.on_gpu else job.repeated_seconds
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
    if len({each.host for each in job.ranks}) > 1:
        fixes[:0] = ["DDP's bf16_compress_hook"] * (most.role == "ddp")
    elif "gloo" in job.backend and most.role != "optimizer":
        fixes.insert(0, 'the backend "gradwire" in place of "gloo" (after import gradwire.backend)')
    if most.role == "other" and most.op == "allreduce":
        fixes.insert(0, "DistributedDataParallel, which sends gradients during the backward pass")
    yield Finding(
        id="exposed-communication",
        seconds=seconds,
        message=f"Communication that does not overlap with compute takes {_cost(seconds, job)}. "
        f"The largest share is {most.op}{_at(most.site)}, which moves "
        f"{format_size(round(most.bytes_per_step))} a step.",
        fix=f"Use {'; or '.join(fixes)}.",
    )


def _slow_link(job: Job, machine: Environment) -> Iterator[Finding]:
    """Yields a link that is slow even if all of the bytes crossed it while the step waited."""
    hosts = len({each.host for each in job.ranks})
    everyone = [each for each in job.collectives if each.group_size == job.world_size]
    large = [each for each in everyone if each.bytes_per_step >= 2**20 * each.calls_per_step]
    seconds = sum(each.transfer_seconds for each in large)
    if hosts < 2 or not machine.link or job.partial_steps or seconds < _LONG * job.step_seconds:
        return
    # A ring over all ranks sends the most. An all-gather's input is one rank's share of it.
    sent = sum(
        each.bytes_per_step
        * (each.group_size if each.op == "allgather" else 1)
        * bus_factor(each.group_size, each.op)
        for each in large
    )
    link = machine.link * ports_in_use(machine.link_ports, job.world_size / hosts)
    if sent / seconds < _SLOW_LINK * link:
        yield Finding(
            id="slow-link",
            seconds=seconds - sent / link,
            message=f"The job gets at most {format_rate(sent / seconds)} from a link of "
            f"{format_rate(link)}. That costs {_cost(seconds - sent / link, job)}.",
            fix="Check that GLOO_SOCKET_IFNAME names the fast interface, and test each link with "
            "`gradwire doctor`.",
        )


def _why_times_say_nothing(job: Job) -> Finding | None:
    """Returns why the job's times cannot be judged, if they cannot."""
    bins = job.timeline.step_seconds
    if job.measured_steps < FEWEST_STEPS or not job.step_seconds:
        message = f"The job took {counted(job.steps, 'step')}, which is too few to judge its speed."
        fix = f"Let it run for {WARM_UP_STEPS + FEWEST_STEPS} steps at least, and better for 50."
    elif job.on_gpu:
        message = (
            "The job runs on GPUs, where the host's clock shows only when work is launched. So "
            "its speed is not judged, and only the findings that need no times are given."
        )
        fix = "Use torch.profiler for the time that the GPUs spend."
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
        found += [doubt] * (job.stall is None)
    else:
        late = [*_late_ranks(job)]
        found += [*late, *_slow_data(job), *_gc_pauses(job)]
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
