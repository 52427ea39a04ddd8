"""Implements the strategy `diloco`: workers train apart, and synchronise every few steps.

The ranks of a host are one worker, and average their gradients exactly in every step. On a single
host, each rank is a worker.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.comm.group import host_of
from gradwire.errors import UsageError
from gradwire.training.checks.checksums import versions
from gradwire.training.checks.replicas import ReplicaChecker
from gradwire.training.comm_context import CommContext
from gradwire.training.outer.optimizer import OuterOptimizer
from gradwire.training.outer.weight_loading import WeightLoading
from gradwire.training.plan import Plan
from gradwire.training.strategies.allreduce import AllReduce
from gradwire.training.strategies.unsynchronised import Unsynchronised
from gradwire.training.tensors import group_indices, match_layouts

_LEAVE_THE_BLOCK = "leave the block of shared_weights() first"


class DiLoCo:
    """Runs the outer optimizer after each step of `inner`, the strategy within a worker."""

    @staticmethod
    def check_supported(optimizer: Optimizer, named: dict[str, Tensor]) -> None:
        if group_indices(optimizer).keys().isdisjoint(named.values()):
            raise UsageError("the optimizer has no trainable parameter; give it the module's")

    def __init__(
        self,
        context: CommContext,
        optimizer: Optimizer,
        module: nn.Module,
        named: dict[str, Tensor],
        plan: Plan,
    ) -> None:
        self._context, self._optimizer, self._module = context, optimizer, module
        # Another wrapper may train the module's other parameters, and has its own outer optimizer.
        held = group_indices(optimizer)
        own = {name: each for name, each in named.items() if each in held}
        self._parameters, hosts = [*own.values()], context.hosts
        workers = hosts if len(hosts) > 1 else [[rank] for rank in hosts[0]]
        self.worker = workers[host_of(workers, context.comm.rank)]
        self.worker_context = context.subcontext(self.worker)
        self.inner: AllReduce | Unsynchronised = Unsynchronised(optimizer)
        if len(self.worker) > 1:
            exact = Plan(bucket_bytes=plan.bucket_bytes)
            self.inner = AllReduce(self.worker_context, optimizer, named, exact)
        self.outer = OuterOptimizer(context, own, plan)
        self._checker = ReplicaChecker(context, optimizer, module, own)
        self.loading = WeightLoading(module, self._parameters)
        # The shared weights are taken at the first step, since the user may load some until then.
        self._has_started = False
        # This worker's weights, while the module holds the shared ones.
        self._own_weights: list[Tensor] | None = None

    @property
    def is_running(self) -> bool:
        """Returns whether training has begun, and no other weights have been loaded since."""
        return self._has_started and (
            self._own_weights is not None or not self.loading.has_new_weights
        )

    @torch.no_grad()
    def before_step(self) -> None:
        if self._own_weights is not None:
            raise UsageError(f"step() would train the shared weights; {_LEAVE_THE_BLOCK}")
        if not self.is_running:
            self.outer.restart()
            self._checker.check_weights(in_full=True, is_due=True)
            self._has_started = True

    @torch.no_grad()
    def after_step(self) -> None:
        self.outer.after_inner_step()
        self.loading.record({})

    @torch.no_grad()
    def merge_workers(self) -> None:
        """Gives every rank the exact mean of the workers' weights. All ranks must call it."""
        if not self.is_running:
            return
        context = self._context
        context.finish()
        context.compare("the end of training")
        for each in self._parameters:
            context.run("merge", partial(context.comm.all_reduce, each.data, "avg"))
        self._has_started = False

    @contextlib.contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Puts the shared weights into the module for the block, without communicating."""
        if self._own_weights is not None or not self.is_running:
            yield
            return
        weights = [each.data for each in self._parameters]
        self._own_weights, before = [each.clone() for each in weights], versions(self._parameters)
        try:
            torch._foreach_copy_(weights, self.outer.shared_weights)
            yield
        finally:
            torch._foreach_copy_([each.data for each in self._parameters], self._own_weights)
            self._own_weights = None
            self.loading.forget_loads()  # any in the block have just been undone
        after = versions(self._parameters)
        # Moving the module, as to save it from the CPU, changes only the addresses.
        if any(old and new and old[1] != new[1] for old, new in zip(before, after, strict=False)):
            raise UsageError(f"a change to the weights has been undone; {_LEAVE_THE_BLOCK}")

    def worker_state(self) -> dict[str, Any]:
        """Returns what differs between the workers: weights, buffers and the optimizer's state."""
        state, places = self._optimizer.state, enumerate(self._parameters)
        return {
            "weights": self._own_weights or [each.detach() for each in self._parameters],
            "buffers": {name: each.detach() for name, each in self._module.named_buffers()},
            "optimizer": {index: state[each] for index, each in places if each in state},
            "own_gradient": self.outer.own_gradient(),
        }

    @torch.no_grad()
    def load(self, outer: dict[str, Any] | None, workers: Sequence[dict[str, Any]]) -> None:
        """Loads the outer optimizer's state, and the first of the saved `workers` as this one."""
        if self._own_weights is not None:
            raise UsageError(f"the loaded weights would be undone; {_LEAVE_THE_BLOCK}")
        self._has_started = outer is not None
        if outer is None:
            return
        own = workers[0]
        self.outer.load_state_dict(outer, own["own_gradient"])
        if own["optimizer"] is not None:
            self._load_inner_state(own["optimizer"])
        candidates = zip(*(w["weights"] for w in workers), self.outer.shared_weights, strict=True)
        saved = dict(zip(self._parameters, map(list, candidates), strict=True))
        for name, buffer in self._module.named_buffers():
            if name in own["buffers"] and own["buffers"][name].shape == buffer.shape:
                saved[buffer] = [each["buffers"].get(name, buffer) for each in workers]
        for tensor, values in saved.items():
            tensor.copy_(values[0])
        self.loading.record(saved)

    def _load_inner_state(self, by_index: dict[int, Any]) -> None:
        """Replaces the state of each parameter, through the optimizer's own way of loading."""
        loaded = self._optimizer.state_dict()
        numbers = [number for group in loaded["param_groups"] for number in group["params"]]
        number_of = dict(zip(group_indices(self._optimizer), numbers, strict=True))
        for index, parameter in enumerate(self._parameters):
            loaded["state"].pop(number_of.get(parameter), None)
            if index in by_index:
                loaded["state"][number_of[parameter]] = by_index[index]
        self._optimizer.load_state_dict(loaded)
        match_layouts(self._optimizer)
