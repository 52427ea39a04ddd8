"""Averages buckets over the ranks, with a plan's algorithm and wire type."""

from collections.abc import Sequence

from torch import Tensor

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.quantization.buckets import QuantizedBucket, Span
from gradwire.comm.quantization.collectives import QuantizedCollectives, all_to_all_on
from gradwire.comm.reducer import Reducer
from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.training.comm_context import CommContext
from gradwire.training.error_feedback import ErrorFeedback
from gradwire.training.plan import Plan
from gradwire.training.tensors import wire_dtype


def quantized_collectives(
    context: CommContext, plan: Plan, owners: int = 0
) -> QuantizedCollectives | None:
    """Returns the collectives for the plan's wire type, or None if nothing is to be quantised."""
    comm, bits = context.comm, QUANTIZED_BITS.get(plan.wire_dtype or "")
    if not bits or comm.size == 1:
        return None
    return QuantizedCollectives(all_to_all_on(comm), comm.rank, context.hosts, bits, owners)


class Averager:
    """Replaces the contents of a flat bucket with their mean over the ranks."""

    def __init__(
        self, context: CommContext, plan: Plan, buckets: Sequence[Sequence[Span]], owners: int = 0
    ) -> None:
        """Takes each bucket's tensors. The first `owners` ranks sum them if they are quantised."""
        self._context, self._wire = context, plan.wire_dtype
        self._spec = parse_spec(plan.algorithm, context.comm.size)
        self._quantized: list[QuantizedBucket] = []
        self.feedback: ErrorFeedback | None = None
        if collectives := quantized_collectives(context, plan, owners):
            device = context.comm.device
            self._quantized = [QuantizedBucket(collectives, spans, device) for spans in buckets]
            self.feedback = ErrorFeedback(part for each in self._quantized for part in each.buffers)

    def average(self, bucket: int, flat: Tensor) -> None:
        context = self._context
        algorithm, wire = self._spec.pick(len(flat)), wire_dtype(self._wire, flat.dtype)
        if self._quantized:
            self._quantized[bucket].all_reduce(flat, context.comm.size)
        elif algorithm.name == "native" and not algorithm.shards and not wire:
            context.comm.all_reduce(flat, "avg")
        else:
            reducer = Reducer(
                context.comm, algorithm, context.hosts, lambda: context.host_comm, wire, bucket
            )
            reducer.all_reduce(flat, "avg")
