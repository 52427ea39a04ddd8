"""Averages buckets over the ranks, with a plan's algorithm and wire type."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.backends.c10d import TorchComm
from gradwire.comm.base import Finish, finished, then
from gradwire.comm.quantization.buckets import QuantizedBucket, Span
from gradwire.comm.quantization.collectives import (
    QuantizedCollectives,
    Stages,
    advance,
    all_to_all_on,
    run_to_end,
)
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
        self._under_way: list[Stages] = []
        self.feedback: ErrorFeedback | None = None
        if collectives := quantized_collectives(context, plan, owners):
            device = context.comm.device
            self._quantized = [QuantizedBucket(collectives, spans, device) for spans in buckets]
            self.feedback = ErrorFeedback(part for each in self._quantized for part in each.buffers)

    def start(self, bucket: int, flat: Tensor) -> Finish:
        """Starts averaging a bucket. The plan's own algorithms have finished when it returns."""
        context, comm = self._context, self._context.comm
        algorithm, wire = self._spec.pick(len(flat)), wire_dtype(self._wire, flat.dtype)
        if self._quantized:
            stages = advance(self._quantized[bucket].stages(flat, comm.size))
            self._under_way = advance(self._under_way) + stages
            return self._finish_quantized
        is_native = algorithm.name == "native" and not algorithm.shards
        if is_native and not wire:
            return comm.start_all_reduce_mean(flat)
        if is_native and wire and isinstance(comm, TorchComm):
            # Divided first, as the sum might not fit the wire's type.
            finish = comm.start_sum(narrow := flat.div_(comm.size).to(wire))
            return then(finish, partial(flat.copy_, narrow))
        reducer = Reducer(comm, algorithm, context.hosts, lambda: context.host_comm, wire, bucket)
        reducer.all_reduce(flat, "avg")
        return finished

    def _finish_quantized(self) -> None:
        under_way, self._under_way = self._under_way, []
        run_to_end(under_way)
