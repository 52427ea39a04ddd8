"""Data-parallel training in the user's own loop."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise, zip_longest
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from gradwire.comm.base import Group
from gradwire.comm.roll import Roll
from gradwire.errors import MismatchError, UsageError
from gradwire.plan.plan import Plan
from gradwire.sync.averaging import AllReduce, Simple
from gradwire.sync.links import Links, group_like
from gradwire.sync.servers import Servers
from gradwire.sync.sharded import may_split
from gradwire.sync.strategy import Strategy


def _everything(optimizer: Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Tied weights appear once. The optimizer may have more, such as a loss's own."""
    if not isinstance(optimizer, Optimizer) or isinstance(optimizer, DistributedOptimizer):
        raise UsageError("the first argument must be a plain torch optimizer, and the module next")
    if not isinstance(module, nn.Module) or isinstance(module, nn.parallel.DistributedDataParallel):
        raise UsageError("the second argument must be the module itself, without DDP around it")
    named: dict[str, Tensor] = dict(module.named_parameters())
    known = set(named.values())
    others = [p for group in optimizer.param_groups for p in group["params"] if p not in known]
    return named | {f"the optimizer's parameter {i}": each for i, each in enumerate(others)}


def _check(optimizer: Optimizer, module: nn.Module, named: dict[str, Tensor], plan: Plan) -> None:
    if len({each.device for each in named.values()}) != 1:
        raise UsageError("the module needs trainable parameters, all on one device; move it first")
    for name, layer in module.named_modules():
        if (
            isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.sparse
            and layer.weight.requires_grad
        ):
            raise UsageError(
                f"{name or 'the module'} has sparse gradients; make it with sparse=False, "
                "or use DistributedDataParallel"
            )
    held = {p for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in named.items():
        if type(parameter) not in (nn.Parameter, Tensor) or not parameter.is_floating_point():
            raise UsageError(f"{name} is not a plain, real tensor; use DistributedDataParallel")
        if plan.strategy != "ps":
            continue
        if parameter not in held:
            raise UsageError(
                f"{name} is trainable but not in the optimizer; freeze it, or use "
                "strategy='allreduce'"
            )
        dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
        if not dense and not parameter.is_contiguous():
            raise UsageError(f"{name} has gaps in memory; clone it, or use strategy='allreduce'")
    if plan.strategy == "ps":
        may_split(optimizer)
        spans = sorted((each.data_ptr(), each.nbytes, name) for name, each in named.items())
        for (start, length, name), (following, _, other) in pairwise(spans):
            if start + length > following:
                raise UsageError(
                    f"{name} and {other} share memory; tie them as one Parameter, "
                    "or use strategy='allreduce'"
                )


def _agree(group: Group, plan: Plan, optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    lines = [repr(plan), type(optimizer).__name__] + [
        f"{name} of {[*each.shape]} x {each.dtype}{', trainable' * each.requires_grad}"
        f"{'' if each.is_contiguous() else f', with strides {each.stride()}'}"
        for name, each in tensors.items()
    ]
    first, *others = Roll(group.within("agreement")).exchange(lines, list[str])
    for rank, theirs in enumerate(others, start=1):
        for a, b in zip_longest(first, theirs, fillvalue="nothing more"):
            if a != b:
                raise MismatchError(
                    f"the ranks disagree: rank {group.name_of(0)} has {a} but rank "
                    f"{group.name_of(rank)} has {b}; build the same on every rank"
                )


def _members(optimizer: Optimizer) -> list[list[int]]:
    return [[*map(id, group["params"])] for group in optimizer.param_groups]


def _end(links: Links, hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
    links.close()


class DistributedOptimizer(Optimizer):
    """Wraps `optimizer` so that every rank's `module` follows the mean gradient, in place of DDP.

    Making one copies rank 0's weights to the others. That, `step`, `clip_grad_norm_`,
    `consolidate_state_dict` and a backward pass outside `no_sync` are calls for every rank.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        *,
        strategy: str | None = None,
        plan: Plan | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        if plan is not None and not isinstance(plan, Plan):
            raise UsageError("plan must be a gradwire.Plan; read a file with Plan.load(path)")
        if plan and strategy not in (None, plan.strategy):
            raise UsageError(f"the plan's strategy is {plan.strategy}, not {strategy}; give one")
        plan = plan or Plan(strategy=strategy or "allreduce")
        self._wrap(optimizer, module, plan, lambda: group_like(process_group))

    @classmethod
    def _among(
        cls, group: Group, optimizer: Optimizer, module: nn.Module, plan: Plan, *worker: Any
    ) -> Self:
        """For ranks that we started. `worker` is how many devices one has, and their algorithm."""
        wrapped = cls.__new__(cls)
        wrapped._wrap(optimizer, module, plan, lambda: group, *worker)
        return wrapped

    def _wrap(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        plan: Plan,
        join: Callable[[], Group],
        devices: int = 1,
        inside: str = "simple",
    ) -> None:
        everything = _everything(optimizer, module)
        named = {name: p for name, p in everything.items() if p.requires_grad and p.numel()}
        _check(optimizer, module, named, plan)
        self._optimizer, self._module = optimizer, module
        self._frozen = {name: p for name, p in everything.items() if not p.requires_grad}
        self._members = _members(optimizer)
        group, tensors = join(), everything | dict(module.named_buffers())
        _agree(group, plan, optimizer, tensors)
        self._links = links = Links(group, plan.backend, next(iter(named.values())).device)
        hooks: list[Any] = []
        self._close = weakref.finalize(self, _end, links, hooks)
        links.copy_from_first([*tensors.values()])
        self._strategy: Strategy
        if plan.strategy == "simple":
            self._strategy = Simple(links, optimizer, named, plan, devices, inside)
        else:
            kind = Servers if plan.strategy == "ps" else AllReduce
            self._strategy = kind(links, optimizer, named, plan)
        hooks += self._strategy.hooks

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the wrapped optimizer's."""
        if name == "_optimizer" or name.startswith(("__", "_step_supports")):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        theirs = name in ("param_groups", "state", "defaults")
        object.__setattr__(self._optimizer if theirs else self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(
            "a DistributedOptimizer cannot be pickled or copied; save its state_dict()"
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Afterwards every rank has the same weights, and rank 0's buffers."""
        if _members(self._optimizer) != self._members:
            self.add_param_group({})
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise UsageError(
                    f"{name} was frozen when it was wrapped; drop this wrapper and wrap again"
                )
        loss = self._strategy.update(closure)
        self._strategy.expect_round()
        self._strategy.steps += 1
        self._links.copy_from_first([*self._module.buffers()])
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._strategy.expect_round()
        self._strategy.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate. The next one outside, or `step`, reduces."""
        before, self._strategy.enabled = self._strategy.enabled, False
        try:
            yield
        finally:
            self._strategy.enabled = before

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Scales the mean gradient to a 2-norm of at most `max_norm`. Returns the norm before."""
        self._strategy.complete()
        return self._strategy.clip(float(max_norm))

    def consolidate_state_dict(self) -> None:
        """Lets `state_dict` be called on any rank, until the next step. Only `ps` needs it."""
        self._strategy.consolidate()

    def state_dict(self) -> dict[str, Any]:
        """In the wrapped optimizer's ordinary form. It never communicates."""
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state_dict)
        # Fused kernels pair elements by their order in memory, and a file does not keep that.
        for parameter, state in self._optimizer.state.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError("a wrapped optimizer's parameters cannot change; change them, then wrap")
