"""The strategy `ps`: each rank sums some of the gradients, and runs the optimizer on them alone.

Gradients are reduced straight from where autograd left them, and weights are gathered straight
into the parameters. Only short tensors are packed.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.base import Finish, finished
from gradwire.errors import UsageError
from gradwire.plan.plan import Plan
from gradwire.plan.shards import LANES, SHARD_BYTES, split_shards, whole_shards
from gradwire.sync.links import Links
from gradwire.sync.placeholder import Placeholder
from gradwire.sync.route import route_for
from gradwire.sync.sharded import ShardedOptimizer, may_split
from gradwire.sync.strategy import Strategy, by_type, weakly, wire_for


class Servers(Strategy):
    def __init__(
        self, links: Links, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        comm, parameters = links.comm, [*named.values()]
        cut = split_shards if may_split(optimizer) else whole_shards
        size = SHARD_BYTES if plan.bucket_bytes is None else plan.bucket_bytes
        shards = [
            shard
            for dtype, counts in by_type(parameters).items()
            for shard in cut(counts, dtype.itemsize, comm.size, size)
        ]
        self._homes = [parameter.detach() for parameter in parameters]
        self._routes = [route_for(shard, comm.rank, self._homes) for shard in shards]
        self._routes.sort(key=lambda route: min(route.tensors), reverse=True)
        self._last_route = {t: i for i, route in enumerate(self._routes) for t in route.tensors}
        self._wire = plan.wire_dtype
        self._last_gradients: dict[int, Tensor | None] = {}
        self._under_way: deque[tuple[Finish, list[tuple[Tensor, Tensor]]]] = deque()
        self._served = [pair for r in self._routes for pair in zip(r.own, r.means, strict=True)]
        self._sharded = ShardedOptimizer(optimizer, parameters, self._served)
        self._placeholders = [*map(Placeholder.like, parameters)]
        # Whether a parameter's mean from earlier rounds still counts.
        self._carried = [False] * len(parameters)
        super().__init__(links, optimizer, named, [route.tensors for route in self._routes])
        # Kept, since autograd would otherwise drop these nodes and their hooks.
        self._nodes = [torch.autograd.graph.get_gradient_edge(each).node for each in parameters]
        self.hooks += [
            node.register_prehook(weakly(self._make_room, index))
            for index, node in enumerate(self._nodes)
        ]

    def _make_room(self, index: int) -> None:
        """Before autograd adds to `.grad`."""
        parameter = self.parameters[index]
        if parameter.grad is self._placeholders[index]:
            self._carried[index], parameter.grad = True, None
        elif parameter.grad is None:
            self._carried[index] = False

    def _local_gradient(self, index: int) -> Tensor | None:
        gradient = self.parameters[index].grad
        if gradient is None or gradient is self._placeholders[index]:
            self._carried[index] = gradient is not None
            return None
        return gradient

    def _prepare(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        route = self._routes[bucket]
        rows = route.gradient_rows(gradients)
        # No layer follows the last. Freed now, its pages would only go back to the system.
        self._last_gradients = gradients if route is self._routes[-1] else {}
        for index, gradient in gradients.items():
            # Let go at once, the next layer's gradient reuses the pages and need not fault in new.
            if gradient is not None and self._last_route[index] == bucket:
                self.parameters[index].grad = self._placeholders[index]
        earlier = [
            (mean, mean.clone())
            for piece, mean in zip(route.own, route.means, strict=True)
            if self._carried[piece.tensor]
        ]
        return partial(self._reduce, bucket, rows, earlier)

    def _reduce(
        self, bucket: int, rows: list[Tensor], earlier: list[tuple[Tensor, Tensor]]
    ) -> None:
        comm, route = self.links.comm, self._routes[bucket]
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
        for index, parameter in enumerate(self.parameters):
            parameter.grad = (
                self._placeholders[index] if made[index] or self._carried[index] else None
            )
        self._carried = [False] * len(self.parameters)  # from here on, the placeholder says it

    def _live(self) -> list[bool]:
        """Which parameters have a gradient. The user may have cleared some since the round."""
        self.complete()
        live = []
        for name, parameter, placeholder in zip(
            self.names, self.parameters, self._placeholders, strict=True
        ):
            live.append(parameter.grad is placeholder)
            if not live[-1] and parameter.grad is not None:
                raise UsageError(
                    f"the .grad of {name} was replaced after backward(), which the strategy ps "
                    "cannot honour; use strategy='allreduce'"
                )
        return live

    def _rehome(self) -> None:
        """After `parameter.data = ...`, its values go back to the memory that we serve from."""
        for name, parameter, home in zip(self.names, self.parameters, self._homes, strict=True):
            if parameter.data_ptr() != home.data_ptr():
                if (parameter.dtype, parameter.shape) != (home.dtype, home.shape):
                    raise UsageError(
                        f"{name} has changed its type or shape; do that before wrapping"
                    )
                parameter.data = home.copy_(parameter.detach())

    def update(self, closure: Callable[[], Any] | None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        live = self._live()
        self._rehome()
        self._sharded.step(live)
        self.links.run("step", self._hand_back)
        return loss

    def _hand_back(self) -> None:
        started = [self.links.comm.start_gathering(route.weight_rows()) for route in self._routes]
        for route, finish in zip(self._routes, started, strict=True):
            finish()
            route.take_weights()
        # The engine writes past autograd, which must still refuse a graph made with old weights.
        torch.autograd.graph.increment_version(self.parameters)

    def clip(self, max_norm: float) -> Tensor:
        live, comm = self._live(), self.links.comm
        means = [mean for piece, mean in self._served if live[piece.tensor]]
        square = torch.zeros((), dtype=torch.float64, device=comm.device)
        for mean in means:
            wide = torch.promote_types(mean.dtype, torch.float32)
            square += torch.linalg.vector_norm(mean, dtype=wide).double().square()
        self.links.run("clip_grad_norm_", partial(comm.all_reduce, square))
        norm = square.sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as torch's own
        for mean in means:
            mean.mul_(factor)
        return norm.to(self.parameters[0].dtype)

    def zero_grad(self, set_to_none: bool) -> None:
        self._last_gradients = {}
        for parameter, placeholder in zip(self.parameters, self._placeholders, strict=True):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None and parameter.grad is not placeholder:
                parameter.grad.detach_().zero_()
        if set_to_none:
            self._carried = [False] * len(self.parameters)
        for route in () if set_to_none else self._routes:
            route.mean.zero_()

    def held_state(self) -> dict[Tensor, Any]:
        return self._sharded.state

    def warm_up(self) -> None:
        self.complete()
        self._rehome()
        self.links.run("step", self._hand_back)

    def consolidate(self) -> None:
        self.links.run(
            "consolidate_state_dict", partial(self._sharded.consolidate, self.links.comm)
        )
