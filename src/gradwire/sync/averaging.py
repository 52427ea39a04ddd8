"""The strategies `allreduce` and `simple`: every rank gets the mean gradient, and steps itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.group import host_of
from gradwire.comm.reducer import Reducer
from gradwire.comm.stepping import run_steps
from gradwire.plan.buckets import assign_buckets
from gradwire.plan.plan import Plan
from gradwire.plan.spec import parse_spec
from gradwire.plan.steps import steps_of
from gradwire.sync.links import Links
from gradwire.sync.strategy import Strategy, by_type, clip_own, laid_out_like, wire_for


class AllReduce(Strategy):
    """Gradients live in their buckets, and those in the memory that the backend reduces fastest."""

    def __init__(
        self, links: Links, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        parameters, buckets = [*named.values()], []
        for dtype, counts in by_type(parameters).items():
            numbers, sizes = [*counts], [count * dtype.itemsize for count in counts.values()]
            buckets += [[numbers[i] for i in b] for b in assign_buckets(sizes, plan.bucket_bytes)]
        buckets.sort(key=min, reverse=True)
        self._plan, self._spec = plan, parse_spec(plan.algorithm, links.comm.size)
        self._flats: list[Tensor] = []
        self._views: dict[int, Tensor] = {}
        for bucket in buckets:
            lengths = [parameters[index].numel() for index in bucket]
            self._flats.append(links.comm.allocate(sum(lengths), parameters[bucket[0]].dtype))
            for index, part in zip(bucket, self._flats[-1].split(lengths), strict=True):
                self._views[index] = laid_out_like(part, parameters[index])
        super().__init__(links, optimizer, named, [*map(set, buckets)])

    def _local_gradient(self, index: int) -> Tensor | None:
        return self.parameters[index].grad

    def _prepare(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        for index, gradient in gradients.items():
            view = self._views[index]
            if gradient is None:
                view.zero_()
            elif gradient is not view:
                self.parameters[index].grad = view.copy_(gradient)
        return partial(self._average, bucket)

    def _average(self, bucket: int) -> None:
        links, flat = self.links, self._flats[bucket]
        algorithm, wire = self._spec.pick(len(flat)), wire_for(self._plan.wire_dtype, flat.dtype)
        if algorithm.name == "native" and not algorithm.shards and not wire:
            links.comm.all_reduce(flat, "avg")
            return
        reducer = Reducer(
            links.comm, algorithm, links.hosts, lambda: links.inside_host, wire, bucket
        )
        reducer.all_reduce(flat, "avg")

    def _conclude(self, made: list[bool]) -> None:
        for index, parameter in enumerate(self.parameters):
            if made[index] and parameter.grad is None:
                parameter.grad = self._views[index]

    def update(self, closure: Callable[[], Any] | None) -> Any:
        if closure is None:
            self.complete()
            return self.optimizer.step()

        def same_everywhere() -> Any:
            # An optimizer such as L-BFGS decides by the loss, and all ranks must decide alike.
            self.expect_round()
            loss = closure()
            self.complete()
            if loss is None:
                return None
            mean = torch.as_tensor(loss).detach().to(self.links.comm.device, copy=True)
            self.links.run("loss", partial(self.links.comm.all_reduce, mean, "avg"))
            return mean

        return self.optimizer.step(same_everywhere)

    def clip(self, max_norm: float) -> Tensor:
        return clip_own(self.optimizer, max_norm)


class Simple(AllReduce):
    """Each worker sums its devices, and the first averages the workers. Nothing overlaps."""

    def __init__(
        self,
        links: Links,
        optimizer: Optimizer,
        named: dict[str, Tensor],
        plan: Plan,
        devices: int,
        inside: str,
    ) -> None:
        """A worker has `devices` ranks, which sum with the algorithm `inside`."""
        super().__init__(links, optimizer, named, plan)
        self._firsts = range(0, links.comm.size, devices)
        workers = [[*range(first, first + devices)] for first in self._firsts]
        self._place = host_of(workers, links.comm.rank)
        self._worker = links.among(workers[self._place]) if devices > 1 else None
        self._inside = parse_spec(inside, devices)

    def _is_due(self, bucket: int, ready: set[int]) -> bool:
        return False

    def _average(self, bucket: int) -> None:
        comm, worker, flat = self.links.comm, self._worker, self._flats[bucket]
        flat.div_(comm.size)  # first, as the sum might not fit 16 bits
        if worker:
            everyone = [[*range(worker.size)]]
            Reducer(worker, self._inside.pick(len(flat)), everyone, lambda: worker).all_reduce(flat)
        if comm.rank in self._firsts:
            steps = steps_of("simple", self._place, len(self._firsts), len(flat))
            with comm.on_the_wire(flat, wire_for(self._plan.wire_dtype, flat.dtype)) as carried:
                run_steps(comm, self._firsts, steps, carried, "sum")
        if worker:
            worker.broadcast(flat, 0)
