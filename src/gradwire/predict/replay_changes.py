"""Rewrites a kept step as it would be with other buckets, types, micro-batches or ranks."""

import math
from collections.abc import Callable
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from gradwire.comm.wire import QUANTIZED_BITS, WIRE_BYTES, wire_bytes
from gradwire.predict.simulator import BACKWARD_SHARE
from gradwire.results.job import ReplayCall, ReplayStep
from gradwire.tracing.trace import SMALL_BYTES

_MOST_BUCKETS = 4000


def reduces_gradients(call: ReplayCall) -> bool:
    """Returns whether a call sums gradients across data-parallel ranks."""
    is_reduction = call.op in ("allreduce", "reduce_scatter", "reduce") and call.role != "model"
    is_reduction |= call.role == "hook"
    return (
        is_reduction
        and call.backward_pass > 0
        and (call.role != "other" or call.bytes > SMALL_BYTES)
    )


def is_bucket(call: ReplayCall) -> bool:
    """Returns whether a call reduces one of DDP's buckets."""
    return call.role == "ddp" and reduces_gradients(call)


def can_be_narrowed(call: ReplayCall, wire: str) -> bool:
    """Returns whether a call has gradients that the wire type would make smaller."""
    width = call.element_bytes or 4
    is_plain = call.role != "hook" and (call.role != "fsdp" or wire not in QUANTIZED_BITS)
    return reduces_gradients(call) and is_plain and wire_bytes(wire, width) < width


def _with_calls(step: ReplayStep, keeps: Callable[[ReplayCall], bool]) -> ReplayStep:
    kept = [index for index, call in enumerate(step.calls) if keeps(call)]
    ranks = [
        replace(
            rank, launches=[rank.launches[i] for i in kept], waits=[rank.waits[i] for i in kept]
        )
        for rank in step.ranks
    ]
    return replace(step, calls=[step.calls[index] for index in kept], ranks=ranks)


def without_ranks(step: ReplayStep, late: tuple[int, ...]) -> ReplayStep:
    """Returns the step as it would be if these ranks were as quick as the others."""
    return replace(step, ranks=[each for each in step.ranks if each.rank not in late] or step.ranks)


def with_wire_type(step: ReplayStep, dtype: str) -> ReplayStep:
    """Returns the step with its gradients sent as `dtype`. An unknown type is taken for float32."""

    def narrowed(call: ReplayCall) -> ReplayCall:
        if not can_be_narrowed(call, dtype):
            return call
        share = WIRE_BYTES[dtype] / (call.element_bytes or 4)
        return replace(call, bytes=round(call.bytes * share), sending=call.sending * share)

    return replace(step, calls=[*map(narrowed, step.calls)])


def reduced_once(step: ReplayStep) -> ReplayStep:
    """Returns the step with all but its last backward pass under no_sync(). FSDP is left as is."""

    def keeps(call: ReplayCall) -> bool:
        is_early = call.backward_pass < step.backward_passes
        return not (is_early and reduces_gradients(call) and call.role != "fsdp")

    return _with_calls(step, keeps)


def micro_batch(step: ReplayStep) -> ReplayStep:
    """Returns what accumulating repeats: the data, both passes, and the calls that they need."""
    step = _with_calls(step, lambda call: call.role in ("fsdp", "model"))
    ranks = []
    for rank in step.ranks:
        end = rank.batch_seconds + step.fixed_seconds
        launches, waits = (
            [min(time, end) for time in each] for each in (rank.launches, rank.waits)
        )
        ranks.append(replace(rank, start=0, launches=launches, waits=waits, seconds=end))
    return replace(step, ranks=ranks)


def _buckets_of_pass(step: ReplayStep, number: int) -> ReplayStep:
    return _with_calls(step, lambda call: is_bucket(call) and call.backward_pass == number)


def smallest_bucket(steps: list[ReplayStep]) -> int:
    """Returns the smallest size of a bucket for which a replay is still quick."""
    most = max(sum(call.bytes for call in step.calls if is_bucket(call)) for step in steps)
    return 1 << math.ceil(math.log2(max(most / _MOST_BUCKETS, 1)))


def rebucketed(step: ReplayStep, bucket_bytes: int) -> ReplayStep:
    """Returns the step with DDP's gradients in buckets of another size.

    Between two of the real buckets, gradients are taken to become ready at an even pace.
    """
    others = _with_calls(step, lambda call: not is_bucket(call))
    calls, ranks = others.calls, others.ranks
    for number in sorted({call.backward_pass for call in step.calls if is_bucket(call)}):
        old = _buckets_of_pass(step, number)
        filled = np.cumsum([0, *(call.bytes for call in old.calls)])
        ends = [*range(bucket_bytes, filled[-1], bucket_bytes), int(filled[-1])]
        per_byte = sum(call.sending for call in old.calls) / (ends[-1] or 1)
        latency = fmean(call.latency for call in old.calls)
        calls += [
            replace(old.calls[0], bytes=each, latency=latency, sending=per_byte * each)
            for each in np.diff([0, *ends]).tolist()
        ]
        for rank, was in zip(ranks, old.ranks, strict=True):
            backward = BACKWARD_SHARE * was.batch_seconds / max(step.backward_passes, 1)
            began = min(max(was.launches[-1] - backward, 0), was.launches[0])
            launches = np.interp(ends, filled, [began, *was.launches]).tolist()
            rank.launches += launches
            works_in_call = len(old.calls) > 1 and was.waits == was.launches
            rank.waits += launches if works_in_call else [was.waits[-1]] * len(launches)
    order = sorted(range(len(calls)), key=ranks[0].launches.__getitem__)
    for rank in ranks:
        rank.launches, rank.waits = (
            [each[i] for i in order] for each in (rank.launches, rank.waits)
        )
    return replace(step, calls=[calls[index] for index in order], ranks=ranks)
