"""Finds the causes in a job's collectives: too many, too few, too slow, or not hidden."""

from collections.abc import Iterator

from gradwire.results.environment import Environment
from gradwire.results.job import CollectiveSummary, Job
from gradwire.results.schema import Finding
from gradwire.tracing.bandwidth import bus_bytes, link_allowance
from gradwire.tracing.findings.common import (
    EXPOSED_SHARE,
    LEAST_SECONDS,
    LONG_SHARE,
    RARE_SHARE,
    at_site,
    cost_of,
)
from gradwire.tracing.trace import SMALL_BYTES
from gradwire.units import format_rate, format_size, listed

# This many small calls in a step are reported whatever they cost here, and this many if they cost.
_MANY_CALLS, _SEVERAL_CALLS = 20, 8
_SLOW_LINK = 0.5
# Latency alone can explain a profiled call that is quicker than this.
_LEAST_JUDGED_SECONDS = 2e-3


def _small_calls(job: Job) -> list[CollectiveSummary]:
    """Returns the user's own collectives that are mostly small, if a step has many of them."""
    own = [each for each in job.collectives if each.role == "other" and job.has_sizes]
    small = [each for each in own if each.small_calls_per_step >= 0.5 * each.calls_per_step]
    calls = sum(each.small_calls_per_step for each in small)
    costly = sum(each.transfer_seconds for each in small) >= RARE_SHARE * job.step_seconds
    return (
        small
        if calls >= (_SEVERAL_CALLS if costly and not job.has_only_launch_times else _MANY_CALLS)
        else []
    )


def small_collectives(job: Job) -> Iterator[Finding]:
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
            f"{at_site(most.site)}.{f' They take {cost_of(seconds, job)}.' if seconds else ''}",
            fix="Put the values into one tensor and reduce that once, or reduce metrics only in "
            "the steps that log them.",
        )


def gradient_sync(job: Job) -> Iterator[Finding]:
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
                f" That costs {cost_of(seconds, job)} here, and more on more hosts."
                if seconds
                else ""
            ),
            fix=fix,
        )


def _lossy_options(job: Job, role: str) -> str:
    """Returns a sentence on the lossy ways to send fewer gradients, if any suit the job."""
    options = []
    calls = (call for step in job.replay for call in step.calls if call.role == "ddp")
    widths = {call.element_bytes for call in calls if call.op == "allreduce"}
    if role == "ddp" and widths != {2} and (job.on_gpu or job.host_count != 1):
        # DDP refuses its bf16 hook unless it has NCCL.
        hook = f"DDP's {'bf16' if job.on_gpu else 'fp16'}_compress_hook"
        # Only the steps that are stored for replays record the size of the gradients' dtype.
        options.append(hook if widths else f"{hook} (unless gradients have 16 bits already)")
    if role in ("ddp", "hook", "optimizer") and job.host_count != 1:
        options += ["gradwire.hooks.quantized_hook"] * (role == "ddp")
        options += ['a plan with wire_dtype="int8" or "int4"'] * (role == "optimizer")
        options.append("the strategy diloco")
    return f" Lossy options send less: {listed(options)}." if options else ""


def exposed_communication(job: Job) -> Iterator[Finding]:
    """Yields the data-parallel transfer that holds up the step, less what other findings cover."""
    covered = [*_small_calls(job), *(each for each in job.collectives if each.role == "model")]
    rest = [each for each in job.collectives if each not in covered]
    seconds = job.mean_part("transfer") - sum(each.transfer_seconds for each in covered)
    seconds -= job.repeated_seconds if job.reductions_per_update >= 1.5 else 0
    if not rest or seconds < max(EXPOSED_SHARE * job.step_seconds, LEAST_SECONDS):
        return
    most = max(rest, key=lambda each: (each.transfer_seconds, each.bytes_per_step))
    fixes = ["a larger batch, or several micro-batches a step under no_sync()"]
    if (
        job.host_count == 1
        and not job.on_gpu
        and "gloo" in job.backend
        and most.role != "optimizer"
    ):
        fixes.insert(0, 'the backend "gradwire" in place of "gloo" (after import gradwire.backend)')
    has_ddp = any(each.role == "ddp" for each in job.collectives)
    if most.role == "other" and most.op == "allreduce" and not has_ddp:
        fixes.insert(0, "DistributedDataParallel, which sends gradients during the backward pass")
    moved = f", which moves {format_size(round(most.bytes_per_step))} a step" * job.has_sizes
    doubt = " Some of it may be waiting for the ranks that are missing." * bool(job.partial_steps)
    can_tune = most.role == "ddp" and job.host_count == 1 and job.source == "watch"
    tune = " `gradwire tune -- COMMAND` tries backends and buckets with no edit to the job."
    yield Finding(
        id="exposed-communication",
        seconds=seconds,
        message=f"Communication that does not overlap with compute takes {cost_of(seconds, job)}. "
        f"The largest share is {most.op}{at_site(most.site)}{moved}.{doubt}",
        fix=f"Use {'; or '.join(fixes)}.{tune * can_tune}{_lossy_options(job, most.role)}",
    )


def slow_link(job: Job, machine: Environment) -> Iterator[Finding]:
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
    if not exposed or job.partial_steps or exposed < LONG_SHARE * job.step_seconds:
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
            f"from a link of {format_rate(link)}. That costs {cost_of(lost, job)}.",
            fix=f"Check {check}, and test each link with `gradwire doctor`.",
        )
