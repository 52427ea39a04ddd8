"""The strategy `ps`: each rank sums some of the gradients, and runs the optimizer on them alone.

Gradients are reduced straight from where autograd left them, and weights are gathered straight
into the parameters. Only short tensors are packed.
"""

import zlib
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from gradwire.comm.base import Finish, finished
from gradwire.errors import UsageError
from gradwire.training.checks.replicas import Gradients
from gradwire.training.comm_context import CommContext
from gradwire.training.plan import Plan
from gradwire.training.sharding.buffers import shard_buffers_for
from gradwire.training.sharding.gradients import ShardedGradients
from gradwire.training.sharding.optimizer import ShardedOptimizer, may_split
from gradwire.training.shards import LANES, SHARD_BYTES, split_shards, whole_shards
from gradwire.training.strategies.base import Strategy
from gradwire.training.tensors import by_type, groups_of, wire_for

_USE_ALLREDUCE = "which the strategy ps cannot honour; use strategy='allreduce'"


def _shared_memory(named: dict[str, Tensor]) -> str | None:
    """Returns a refusal if two parameters overlap, as different ranks could then update them."""
    spans = sorted((each.data_ptr(), each.nbytes, name) for name, each in named.items())
    for (start, length, name), (following, _, other) in pairwise(spans):
        if start + length > following:
            return (
                f"{name} and {other} share memory; tie them as one Parameter, "
                "or use strategy='allreduce'"
            )
    return None


class ParameterServer(Strategy):
    def __init__(
        self, context: CommContext, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        comm, parameters = context.comm, [*named.values()]
        cut = split_shards if may_split(optimizer) else whole_shards
        size = SHARD_BYTES if plan.bucket_bytes is None else plan.bucket_bytes
        shards = [
            shard
            for dtype, counts in by_type(parameters).items()
            for shard in cut(counts, dtype.itemsize, comm.size, size)
        ]
        self._homes = [parameter.detach() for parameter in parameters]
        self._routes = [shard_buffers_for(shard, comm.rank, self._homes) for shard in shards]
        self._routes.sort(key=lambda route: min(route.tensors), reverse=True)
        self._last_route = {t: i for i, route in enumerate(self._routes) for t in route.tensors}
        self._wire = plan.wire_dtype
        self._last_gradients: dict[int, Tensor | None] = {}
        self._under_way: deque[tuple[Finish, list[tuple[Tensor, Tensor]]]] = deque()
        self._served = [pair for r in self._routes for pair in zip(r.own, r.means, strict=True)]
        self._sharded = ShardedOptimizer(optimizer, parameters, self._served)
        means: list[list[Tensor]] = [[] for _ in parameters]
        for piece, mean in self._served:
            means[piece.tensor].append(mean)
        self._gradients = ShardedGradients(parameters, means)
        served = {*parameters}
        self._frozen = [each for each in groups_of(optimizer) if each not in served]
        super().__init__(context, optimizer, named, [route.tensors for route in self._routes])
        self.hooks.append(self._gradients)

    @staticmethod
    def check_supported(optimizer: Optimizer, named: dict[str, Tensor]) -> None:
        held = groups_of(optimizer)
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
        may_split(optimizer)
        if refusal := _shared_memory(named):
            raise UsageError(refusal)

    def _local_gradient(self, index: int) -> Tensor | None:
        return self._gradients.local(index)

    def _on_local_gradient(self, index: int) -> None:
        self._gradients.hide_local(index)

    def _prepare(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        route = self._routes[bucket]
        rows = route.gradient_rows(gradients)
        # No layer follows the last. Freed now, its pages would only go back to the system.
        self._last_gradients = gradients if route is self._routes[-1] else {}
        for index, gradient in gradients.items():
            if gradient is not None and self._last_route[index] == bucket:
                self._gradients.release(index, gradient)
        earlier = [
            (mean, mean.clone())
            for piece, mean in zip(route.own, route.means, strict=True)
            if self._gradients.carries(piece.tensor)
        ]
        return partial(self._reduce, bucket, rows, earlier)

    def _reduce(
        self, bucket: int, rows: list[Tensor], earlier: list[tuple[Tensor, Tensor]]
    ) -> None:
        comm, route = self.context.comm, self._routes[bucket]
        finish: Finish = finished
        if wire := wire_for(self._wire, route.mean.dtype):
            # Divided first, as the sum might not fit the wire's type.
            narrow = [(row / comm.size).to(wire) for row in rows]
            comm.reduce_scatter_parts(narrow[comm.rank], narrow)
            route.mean.copy_(narrow[comm.rank])
        else:
            finish = comm.start_averaging(route.mean, rows, bucket % LANES)
        self._under_way.append((finish, earlier))
        while len(self._under_way) > (LANES - 1) * (route is not self._routes[-1]):
            finish, earlier = self._under_way.popleft()
            finish()
            for mean, before in earlier:
                mean.add_(before)

    def _conclude(self, made: list[bool]) -> None:
        self._gradients.conclude(made)

    def _hook_swapped_parameters(self) -> list[int]:
        swapped = super()._hook_swapped_parameters()
        for index in swapped:
            self._gradients.watch(index)
        return swapped

    def _abandon_round(self) -> None:
        super()._abandon_round()
        self._gradients.clear()
        self._under_way.clear()

    def _live(self) -> list[bool]:
        """Returns which parameters have a gradient. The user may have cleared some."""
        return [*map(self._gradients.is_live, range(len(self.parameters)))]

    def gradients(self) -> Gradients:
        rows = zip(self.names, self._live(), self._gradients.rounds, strict=True)
        descriptions = {
            name: f"the gradients of {rounds} backward passes" if live else "no gradient"
            for name, live, rounds in rows
        }
        return Gradients(
            {}, False, descriptions | {"the optimizer": self._sharded.describe_state()}
        )

    def _unusable_gradient(self) -> str | None:
        """Returns a refusal if the user has put values in a gradient that was already sent."""
        for name, parameter, live in zip(self.names, self.parameters, self._live(), strict=True):
            if not live and parameter.grad is not None:
                return f"the .grad of {name} was replaced after backward(), {_USE_ALLREDUCE}"
        if (index := self._gradients.edited_source()) is not None:
            return (
                f"a tensor that held the .grad of {self.names[index]} was edited after "
                f"backward(), {_USE_ALLREDUCE}"
            )
        if any(each.grad is not None and each.grad.any() for each in self._frozen):
            return f"a parameter that was frozen when it was wrapped has a .grad, {_USE_ALLREDUCE}"
        return None

    def follow_parameters(self) -> str | None:
        optimizer: Any = self.optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return (
                "with the strategy ps a step hook would see only pieces of the weights; run it "
                "around step() yourself, or use strategy='allreduce'"
            )
        return self._wrapped.any_changed() or self._unusable_gradient() or self._find_weights()

    def _find_weights(self) -> str | None:
        """Follows `parameter.data = ...` to the new memory. Returns a refusal if it cannot."""
        moved = [
            index
            for index, (now, home) in enumerate(zip(self.parameters, self._homes, strict=True))
            if now.data_ptr() != home.data_ptr() or now.stride() != home.stride()
        ]
        if not moved:
            return None
        if refusal := _shared_memory(dict(zip(self.names, self.parameters, strict=True))):
            return refusal
        for index in moved:
            parameter, home = self.parameters[index], self._homes[index]
            if parameter.stride() != home.stride():  # the shards follow the order in memory
                same_layout = home.new_empty_strided(home.shape, home.stride())
                parameter.data = same_layout.copy_(parameter.detach())
            self._homes[index] = parameter.detach()
            self._gradients.watch(index)
        for route in self._routes:
            route.find_weights()
        self._sharded.find_weights()
        return None

    @_disable_dynamo
    def update(self, closure: Callable[[], Any] | None, check: Callable[[bool], None]) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        check(True)
        initializing = self._is_initializing_step()
        self._sharded.step(self._live())
        self.context.run("step", self._hand_back)
        if initializing:
            self.consolidate()
        return loss

    def _is_initializing_step(self) -> bool:
        """Whether this is how torch's `get_state_dict` makes a new optimizer create its state.

        It steps with a learning rate of 0 and gradients of zeros, and then reads the state.
        """
        return not self.optimizer.state and all(g["lr"] == 0 for g in self.optimizer.param_groups)

    def _hand_back(self) -> None:
        started = [self.context.comm.start_gathering(route.weight_rows()) for route in self._routes]
        for route, finish in zip(self._routes, started, strict=True):
            finish()
            route.take_weights()
        # The engine writes past autograd, which must still refuse a graph made with old weights.
        torch.autograd.graph.increment_version(self.parameters)

    def clip(self, max_norm: float) -> Tensor:
        context, comm, refusal = self.context, self.context.comm, self._unusable_gradient()
        everyones = context.compare(
            "clip_grad_norm_()", [bool(refusal), zlib.crc32(repr(max_norm).encode())]
        )
        if refusal or everyones:
            context.raise_first(refusal)
            raise UsageError("max_norm differs between the ranks; clip alike on every rank")
        live = self._live()
        means = [mean for piece, mean in self._served if live[piece.tensor]]
        square = torch.zeros((), dtype=torch.float64, device=comm.device)
        for mean in means:
            wide = torch.promote_types(mean.dtype, torch.float32)
            square += torch.linalg.vector_norm(mean, dtype=wide).double().square()
        self.context.run("clip_grad_norm_", partial(comm.all_reduce, square))
        norm = square.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch's own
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

    def held_state(self) -> dict[Tensor, Any]:
        return self._sharded.state

    def warm_up(self) -> None:
        self.complete()
        self.context.compare("warmup()")
        self._find_weights()
        self.context.run("step", self._hand_back)

    def consolidate(self) -> None:
        if not self._sharded.whole:
            self.context.compare("consolidate_state_dict()")
            job = partial(self._sharded.consolidate, self.context.comm, self._homes)
            self.context.run("consolidate", job)
