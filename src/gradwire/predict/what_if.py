"""Answers `predict --from` for a watched or imported job, with a row for each replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from gradwire.errors import UsageError
from gradwire.predict.replay import Change, Replay, can_replay
from gradwire.predict.replay_changes import (
    can_be_narrowed,
    is_bucket,
    reduces_gradients,
    smallest_bucket,
)
from gradwire.results.environment import environment_of
from gradwire.results.job import Job
from gradwire.results.schema import Interval, Measurement, Prediction, Result
from gradwire.results.settings import Settings
from gradwire.tracing.findings.own_work import stragglers
from gradwire.tracing.trace import SMALL_BYTES
from gradwire.training.plan import Plan
from gradwire.units import counted, format_rate, format_seconds, format_size, name_ranks

AS_IT_WAS = "as it was"


def _why_no_replay(job: Job) -> str:
    if job.source == "flight-recorder":
        return "a flight-recorder dump has no times; use `gradwire watch`, or a profiler's trace"
    if job.has_only_launch_times:
        return (
            "its GPUs' work was not profiled; watch it for longer, or import a trace with CUDA's "
            "events"
        )
    if job.unmatched:
        return "its ranks' collectives cannot be matched; use `gradwire watch`"
    if not job.has_sizes:
        return "its collectives have no sizes; profile it with record_shapes=True"
    if job.measured_steps and job.source == "watch":
        return "`watch` has not ended, or the ranks do not make the same collective calls"
    if job.measured_steps:
        return "its ranks do not make the same collective calls in a step, or were not timed"
    return "it has no whole step after the warm-up; watch or profile it for longer"


def _late_ranks(job: Job) -> tuple[int, ...]:
    """Returns the stragglers, or if there are none, the rank that waits least."""
    late = stragglers(job) or [min(job.ranks, key=lambda each: each.breakdown.get("waiting", 0))]
    return tuple(each.rank for each in late)


def _has_fsdp(replay: Replay) -> bool:
    return any(call.role == "fsdp" for step in replay.steps for call in step.calls)


def _check(change: Change, replay: Replay, job: Job) -> None:
    """Refuses a change that this job's steps cannot answer."""
    calls = [call for step in replay.steps for call in step.calls]
    hosts = change.hosts or replay.hosts
    if change.bucket_bytes is not None and not any(map(is_bucket, calls)):
        raise UsageError("the job has no buckets of DDP; leave out --bucket-bytes")
    if change.bucket_bytes is not None and change.bucket_bytes < (
        least := smallest_bucket(replay.steps)
    ):
        raise UsageError(
            "that makes too many buckets; give --bucket-bytes "
            f"{format_size(least).replace(' ', '')} or more"
        )
    if (wire := change.wire_dtype) and not any(can_be_narrowed(call, wire) for call in calls):
        raise UsageError(
            f"the job sends no gradients that {wire} would shrink; leave out --wire-dtype"
        )
    if change.sync_every and (hosts == 1 or not any(map(is_bucket, calls))):
        raise UsageError("diloco replaces DDP between several hosts; leave out --sync-every")
    if change.accumulate and not replay.micro_batches:
        raise UsageError("the job's steps have no backward pass; leave out --accumulate")
    if change.without and len(job.ranks) < 2:
        raise UsageError(
            "a straggler shows only beside other ranks; import the traces of more ranks"
        )
    if (change.link or change.hosts or change.ranks_per_host) and not calls:
        raise UsageError(
            "the job has no collectives of all its ranks, and only those are replayed; predict "
            "for its model with --model or --params"
        )
    if hosts > 1 == replay.hosts and not change.link:
        raise UsageError("one host's steps say nothing about a network; give --link")


def _describe(change: Change, replay: Replay) -> str:
    hosts, ranks = change.hosts, change.ranks_per_host
    words = [
        hosts and counted(hosts, "host"),
        ranks and f"{counted(ranks, 'rank')} on each host",
        change.link and (hosts or replay.hosts) > 1 and f"a link of {format_rate(change.link)}",
        change.latency and f"{format_seconds(change.latency)} more latency",
        change.bucket_bytes and f"buckets of {format_size(change.bucket_bytes)}",
        change.wire_dtype and f"{change.wire_dtype} on the wire (lossy)",
        change.sync_every and f"diloco every {counted(change.sync_every, 'step')} (lossy)",
        change.accumulate
        and counted(change.accumulate, "micro-batch") + ", reduced once" * (not _has_fsdp(replay)),
        change.without and f"{name_ranks(change.without)} on time",
    ]
    return ", ".join(word for word in words if isinstance(word, str)) or AS_IT_WAS


def _usual_changes(replay: Replay, job: Job) -> Iterator[Change]:
    """Yields each change that could help this job, for a user who has named none."""
    calls = [call for step in replay.steps for call in step.calls]
    if late := stragglers(job):
        yield Change(without=tuple(each.rank for each in late))
    if replay.link and calls:
        yield Change(link=2 * replay.link, ports=replay.ports)
    # The time of small calls is latency, which neither buckets nor a wire type change.
    large = [call for call in calls if call.bytes > SMALL_BYTES]
    if any(map(is_bucket, large)):
        yield from (
            Change(bucket_bytes=size)
            for size in (4 * 2**20, 100 * 2**20)
            if size >= smallest_bucket(replay.steps)
        )
    between_hosts = replay.hosts > 1 and any(map(is_bucket, calls))
    for wire in ("bfloat16", "int8", "int4") if between_hosts else ("bfloat16",):
        if any(can_be_narrowed(call, wire) for call in large):
            yield Change(wire_dtype=wire)
    if between_hosts:
        yield Change(sync_every=Plan.sync_every)
    if replay.micro_batches and any(map(reduces_gradients, calls)):
        if job.reductions_per_update >= 1.5:
            yield Change(accumulate=replay.micro_batches)
        yield Change(accumulate=2 * replay.micro_batches)


def _row(change: Change, replay: Replay, job: Job, error: float) -> Measurement:
    cluster, seconds = replay.cluster_for(change), replay.step_seconds(change)
    if seconds > 1e12:
        raise UsageError("a step would take thousands of years; check --link")
    alone = replay.step_seconds(change, communicates=False)
    settings = Settings(
        model="the job",
        change=_describe(change, replay),
        accumulate=change.accumulate or replay.micro_batches,
        bucket_bytes=change.bucket_bytes,
        wire_dtype=change.wire_dtype,
        sync_every=change.sync_every or 0,
        link_bytes_per_second=(change.link or replay.link) if cluster.hosts > 1 else None,
    )
    return Measurement(
        benchmark="train",
        backend=job.backend or "job",
        ranks=cluster.ranks,
        hosts=cluster.hosts,
        bytes=round(fmean(sum(call.bytes for call in step.calls) for step in replay.steps)),
        settings=settings.to_dict(),
        status="ok",
        seconds=Interval(seconds),
        predicted=True,
        prediction=Prediction(
            alone_seconds=alone,
            exposed_seconds=max(seconds - alone, 0),
            measured_seconds=job.step_seconds,
            replay_error=error,
        ),
    )


def _assumptions(changes: list[Change], replay: Replay, job: Job) -> Iterator[str]:
    """Yields a sentence for each assumption that bears on these answers."""
    moves = any(change.link or change.hosts or change.ranks_per_host for change in changes)
    if moves and not job.host_count:
        yield "The job is taken to have run on one host. If it did not, import it with --hosts."
    if moves and replay.link_is_unknown:
        yield (
            "The job's own link is not known, so it is taken to have been the limit. Give it to "
            "`watch` or `import` with --link."
        )
    if any(change.hosts or change.ranks_per_host for change in changes):
        yield (
            "Each rank keeps its batch. More ranks also wait longer for their slowest, which is "
            "left out."
        )
    clusters = [*map(replay.cluster_for, changes)]
    if replay.ranks_per_host == 1 and any(each.ranks > each.hosts for each in clusters):
        yield "The job had one rank on each host, so what several would send inside it is left out."
    elif replay.hosts > 1 and any(each.ranks > each.hosts == 1 for each in clusters):
        yield "On one host, a collective is taken to cost only what it did besides the link."
    if any(change.bucket_bytes for change in changes):
        yield "Buckets are cut at any byte, whereas DDP keeps each tensor whole."
    if any(change.wire_dtype for change in changes):
        yield "The time to convert the gradients is left out."
    if any(change.sync_every for change in changes):
        yield "diloco's outer step is taken to overlap nothing, and its optimizer to take no time."
    if any(change.without for change in changes) and not stragglers(job):
        yield "No rank is a straggler, so the one that waits least was taken for it."
    if job.partial_steps:
        yield "Some ranks are missing, so waiting for them is replayed as if it were transfer."
    if (fixed := fmean(step.fixed_seconds for step in replay.steps)) > 0.01 * job.step_seconds:
        yield (
            f"Sends, receives and the collectives of smaller groups take {format_seconds(fixed)} a "
            "step, and stay as they were."
        )
    if moves and _has_fsdp(replay):
        yield "A gather that compute hid is taken to be needed last, which flatters a slower link."


def what_if(
    result: Result, asked: Change, hosts: Sequence[int] | None, without_straggler: bool
) -> Result:
    """Returns the job replayed as it was, and then with the change on each number of hosts."""
    job = result.job
    assert job
    if not can_replay(job):
        raise UsageError(f"the job cannot be replayed: {_why_no_replay(job)}")
    replay = Replay(job, environment_of(result))
    if (asked.link or asked.latency) and max(hosts or [replay.hosts]) == 1:
        unsure = ", or if the job had more, import it with --hosts" * (not job.host_count)
        raise UsageError(f"one host has no link or latency; give --hosts 2{unsure}")
    asked = replace(asked, without=_late_ranks(job) if without_straggler else ())
    changes = [replace(asked, hosts=count) for count in hosts] if hosts else [asked]
    for change in changes:
        _check(change, replay, job)
    if changes == [Change()]:
        changes = [*_usual_changes(replay, job)]
    error = replay.error
    rows = [_row(change, replay, job, error) for change in (Change(), *changes)]
    notes = [*_assumptions(changes, replay, job)]
    return Result(complete=True, workload={"notes": notes}, measurements=rows)
