"""Implements the strategy `ps`, a parameter server that is sharded over the training ranks.

Gradients are reduced straight from where autograd left them, and weights are gathered straight into
the parameters. Only short tensors are packed.
"""

import zlib
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from gradwire.comm.base import Finish, then
from gradwire.comm.quantization.buckets import QuantizedShard, Span, spans_of
from gradwire.comm.quantization.collectives import advance, run_to_end
from gradwire.errors import UsageError
from gradwire.training.averaging import quantized_collectives
from gradwire.training.checks.replicas import Gradients
from gradwire.training.comm_context import CommContext
from gradwire.training.error_feedback import ErrorFeedback
from gradwire.training.plan import Plan
from gradwire.training.sharding.buffers import shard_buffers_for
from gradwire.training.sharding.gradients import ShardedGradients
from gradwire.training.sharding.optimizer import ShardedOptimizer, is_elementwise
from gradwire.training.shards import (
    LANES,
    PACKED_SHARD_BYTES,
    SHARD_BYTES,
    packed_shards,
    split_shards,
    whole_shards,
)
from gradwire.training.strategies.base import Strategy
from gradwire.training.tensors import by_dtype, group_indices, wire_dtype

_USE_ALLREDUCE = "which the strategy ps cannot honour; use strategy='allreduce'"
# Where nothing overlaps, more shards may wait, so that Ray can send them in one call.
_LANES_WITHOUT_OVERLAP = 16


def _overlap_problem(named: dict[str, Tensor]) -> str | None:
    """Returns an error message if two parameters overlap, as different ranks could update them."""
    spans = sorted((each.data_ptr(), each.nbytes, name) for name, each in named.items())
    for (start, length, name), (following, _, other) in pairwise(spans):
        if start + length > following:
            return (
                f"{name} and {other} share memory; tie them as one Parameter, "
                "or use strategy='allreduce'"
            )
    return None


class ParameterServer(Strategy):
    """Averages and updates each piece of the weights on one rank, and then all-gathers them."""

    reduction = "reduce_scatter"

    def __init__(
        self, context: CommContext, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        comm, parameters = context.comm, [*named.values()]
        cut = packed_shards if context.on_gpu else split_shards
        cut = cut if is_elementwise(optimizer) else whole_shards
        usual = PACKED_SHARD_BYTES if context.on_gpu else SHARD_BYTES
        size = usual if plan.bucket_bytes is None else plan.bucket_bytes
        shards = [
            shard
            for dtype, counts in by_dtype(parameters).items()
            for shard in cut(counts, dtype.itemsize, comm.size, size)
        ]
        self._detached = [parameter.detach() for parameter in parameters]
        self._shards = [shard_buffers_for(shard, comm.rank, self._detached) for shard in shards]
        self._shards.sort(key=lambda shard: min(shard.tensors), reverse=True)
        self._last_shard = {t: i for i, shard in enumerate(self._shards) for t in shard.tensors}
        self.wire, self._quantized = plan.wire_dtype, []
        if collectives := quantized_collectives(context, plan):
            lengths = [len(shard.mean) for shard in self._shards]
            spans = [Span(length, first * comm.size) for length, first in spans_of(lengths)]
            self._quantized = [QuantizedShard(collectives, span, comm.device) for span in spans]
            self.feedback = ErrorFeedback(self._quantized)
            self._sums_in_hosts = collectives.has_shared_hosts
        self._lanes = LANES if context.overlaps else _LANES_WITHOUT_OVERLAP
        if context.on_gpu:  # waiting for a shard would hold up the backward pass
            self._lanes = len(self._shards)
        self._last_gradients: dict[int, Tensor | None] = {}
        self._in_flight: deque[tuple[Finish, list[tuple[Tensor, Tensor]]]] = deque()
        self._owned = [pair for shard in self._shards for pair in shard.owned]
        self._sharded = ShardedOptimizer(optimizer, parameters, self._owned)
        means: list[list[Tensor]] = [[] for _ in parameters]
        for piece, mean in self._owned:
            means[piece.tensor].append(mean)
        self._gradients = ShardedGradients(parameters, means)
        trained = {*parameters}
        self._frozen = [each for each in group_indices(optimizer) if each not in trained]
        super().__init__(context, optimizer, named, [shard.tensors for shard in self._shards])
        self.hooks.append(self._gradients)

    @staticmethod
    def check_supported(optimizer: Optimizer, named: dict[str, Tensor]) -> None:
        held = group_indices(optimizer)
        for name, parameter in named.items():
            if parameter not in held:
                raise UsageError(
                    f"{name} is trainable but not in the optimizer; freeze it, or use "
                    "strategy='allreduce'"
                )
            dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
            if not dense and not parameter.is_contiguous():
                raise UsageError(
                    f"{name} has gaps in memory; clone it, or use strategy='allreduce'"
                )
        is_elementwise(optimizer)
        if problem := _overlap_problem(named):
            raise UsageError(problem)

    def _local_gradient(self, index: int) -> Tensor | None:
        return self._gradients.local(index)

    def _on_local_gradient(self, index: int) -> None:
        self._gradients.hide_local(index)

    def _make_job(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        shard = self._shards[bucket]
        rows = shard.gradient_rows(gradients)
        # The last shard's gradients are kept. No later layer would reuse their memory if freed.
        self._last_gradients = gradients if shard is self._shards[-1] else {}
        for index, gradient in gradients.items():
            if gradient is not None and self._last_shard[index] == bucket:
                self._gradients.release(index, gradient)
        earlier = [
            (mean, mean.clone())
            for piece, mean in shard.owned
            if self._gradients.carries(piece.tensor)
        ]
        return partial(self._reduce, bucket, rows, earlier)

    def _reduce(
        self, bucket: int, rows: list[Tensor], earlier: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Starts averaging a shard, and waits for the oldest if too many are in flight.

        After the last shard it waits for all. `earlier` pairs each mean with its value from earlier
        rounds, which is added to it afterwards.
        """
        comm, shard = self.context.comm, self._shards[bucket]
        finish: Finish
        if self._quantized:
            stages = advance([self._quantized[bucket].average(shard.mean, rows)])
            if self._sums_in_hosts:  # only the second stage then uses the link
                stages = advance(stages)
            finish = partial(run_to_end, stages)
        elif wire := wire_dtype(self.wire, shard.mean.dtype):
            # Divided first, as the sum might not fit the wire's type.
            narrow = [(row / comm.size).to(wire) for row in rows]
            own = narrow[comm.rank]
            finish = then(comm.start_reduce_scatter(own, narrow), partial(shard.mean.copy_, own))
        else:
            finish = comm.start_averaging(shard.mean, rows, bucket % self._lanes)
        self._in_flight.append((finish, earlier))
        while len(self._in_flight) > (self._lanes - 1) * (shard is not self._shards[-1]):
            finish, earlier = self._in_flight.popleft()
            finish()
            for mean, before in earlier:
                mean.add_(before)

    def _set_gradients(self, has_grad: list[bool]) -> None:
        self._gradients.end_round(has_grad)

    def _rehook_swapped(self) -> list[int]:
        swapped = super()._rehook_swapped()
        for index in swapped:
            self._gradients.watch(index)
        return swapped

    def _abandon_round(self) -> None:
        super()._abandon_round()
        self._gradients.clear()
        self._in_flight.clear()

    def _has_mean(self) -> list[bool]:
        """Returns which parameters have a mean gradient. The user may have cleared some."""
        return [*map(self._gradients.holds_mean, range(len(self.parameters)))]

    def gradients(self) -> Gradients:
        rows = zip(self.names, self._has_mean(), self._gradients.rounds, strict=True)
        descriptions = {
            name: f"the gradients of {rounds} backward passes" if has_mean else "no gradient"
            for name, has_mean, rounds in rows
        }
        return Gradients(
            {}, False, descriptions | {"the optimizer": self._sharded.describe_state()}
        )

    def _gradient_problem(self) -> str | None:
        """Returns an error message if the user has changed a gradient that was already sent."""
        for index, (name, parameter) in enumerate(zip(self.names, self.parameters, strict=True)):
            if not self._gradients.holds_mean(index) and parameter.grad is not None:
                return f"the .grad of {name} was replaced after backward(), {_USE_ALLREDUCE}"
        if (edited := self._gradients.edited_source()) is not None:
            return (
                f"a tensor that held the .grad of {self.names[edited]} was edited after "
                f"backward(), {_USE_ALLREDUCE}"
            )
        if any(each.grad is not None and each.grad.any() for each in self._frozen):
            return f"a parameter that was frozen when it was wrapped has a .grad, {_USE_ALLREDUCE}"
        return None

    def adapt_to_parameters(self) -> str | None:
        optimizer: Any = self.optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return (
                "with the strategy ps a step hook would see only pieces of the weights; run it "
                "around step() yourself, or use strategy='allreduce'"
            )
        return self._wrapped.any_change() or self._gradient_problem() or self._track_weights()

    def _track_weights(self) -> str | None:
        """Follows `parameter.data = ...` to the new memory, or returns an error message."""
        moved = [
            index
            for index, (now, before) in enumerate(zip(self.parameters, self._detached, strict=True))
            if now.data_ptr() != before.data_ptr() or now.stride() != before.stride()
        ]
        if not moved:
            return None
        if problem := _overlap_problem(dict(zip(self.names, self.parameters, strict=True))):
            return problem
        for index in moved:
            parameter, before = self.parameters[index], self._detached[index]
            if parameter.stride() != before.stride():  # the shards follow the order in memory
                same_layout = before.new_empty_strided(before.shape, before.stride())
                parameter.data = same_layout.copy_(parameter.detach())
            self._detached[index] = parameter.detach()
            self._gradients.watch(index)
        for shard in self._shards:
            shard.refresh_views()
        self._sharded.refresh_views()
        return None

    @_disable_dynamo
    def update(self, closure: Callable[[], Any] | None, check: Callable[[bool], None]) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        check(True)
        initializing = self._is_initializing_step()
        self._sharded.step(self._has_mean())
        self.context.run("step", self._gather_weights, ("allgather", self._own_bytes))
        if initializing:
            self.consolidate()
        return loss

    @cached_property
    def _own_bytes(self) -> int:
        return sum(each.nbytes for each in self.parameters) // self.context.comm.size

    def _is_initializing_step(self) -> bool:
        """Returns whether this looks like the step with which `get_state_dict` creates a new state.

        That function of torch's steps with a learning rate of 0 and gradients of zeros, and then
        reads the state.
        """
        return not self.optimizer.state and all(g["lr"] == 0 for g in self.optimizer.param_groups)

    def _gather_weights(self) -> None:
        """All-gathers the weights that each rank has updated."""
        started = [self.context.comm.start_gathering(shard.weight_rows()) for shard in self._shards]
        for shard, finish in zip(self._shards, started, strict=True):
            finish()
            shard.unpack_weights()
        # The engine bypasses autograd, which must still reject a graph built with the old weights.
        torch.autograd.graph.increment_version(self.parameters)

    def clip(self, max_norm: float) -> Tensor:
        context, comm, problem = self.context, self.context.comm, self._gradient_problem()
        by_rank = context.compare(
            "clip_grad_norm_()", [bool(problem), zlib.crc32(repr(max_norm).encode())]
        )
        if problem or by_rank:
            context.raise_if_any(problem)
            raise UsageError("max_norm differs between the ranks; clip alike on every rank")
        has_mean = self._has_mean()
        means = [mean for piece, mean in self._owned if has_mean[piece.tensor]]
        square = torch.zeros((), dtype=torch.float64, device=comm.device)
        for mean in means:
            wide = torch.promote_types(mean.dtype, torch.float32)
            square += torch.linalg.vector_norm(mean, dtype=wide).double().square()
        self.context.run("clip_grad_norm_", partial(comm.all_reduce, square))
        norm = square.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # the same formula as torch's
        for mean in means:
            mean.mul_(factor)
        return norm.to(self.parameters[0].dtype)

    def zero_grad(self, set_to_none: bool) -> None:
        self._last_gradients = {}
        if set_to_none:
            self._gradients.clear()
        for parameter in self._frozen if set_to_none else (*self._frozen, *self.parameters):
            if set_to_none or parameter.grad is None:
                parameter.grad = None
            else:
                gradient = parameter.grad
                (gradient.detach_() if gradient.grad_fn else gradient).zero_()

    def local_state(self) -> dict[Tensor, Any]:
        return self._sharded.state

    def warm_up(self) -> None:
        super().warm_up()
        self.context.compare("warmup()")
        self._track_weights()
        self.context.run("step", self._gather_weights)

    def consolidate(self) -> None:
        if not self._sharded.is_consolidated:
            self.context.compare("consolidate_state_dict()")
            job = partial(self._sharded.consolidate, self.context, self._detached)
            self.context.run("consolidate", job)
