"""Carries out a plan on a framework's modules and optimizers. Each adapter says when."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire.errors import UsageError
from gradwire.training.comm_context import timeout_of
from gradwire.training.ddp_hooks import state_and_hook
from gradwire.training.optimizer import DistributedOptimizer
from gradwire.training.plan import Plan, keeps_ddp
from gradwire.training.quantized_hook import QuantizedState
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.training.tensors import group_indices

_HOOKS_KEY = "gradwire_hooks"


def override(owner: Any, name: str, replacement: Callable[..., Any], *arguments: Any) -> None:
    """Makes `owner.name(...)` call `replacement(*arguments, original, ...)`, on this object alone.

    The user's own subclass keeps working, and the object can still be pickled.
    """
    original = vars(owner).get(name) or functools.partial(getattr(type(owner), name), owner)
    setattr(owner, name, functools.partial(replacement, *arguments, original))


class PlannedTraining:
    """Holds the DDP hooks or the wrapped optimizers that apply a plan to one training run."""

    def __init__(self, plan: Plan, scales_loss: bool) -> None:
        self.plan, self.keeps_ddp, self._scales_loss = plan, keeps_ddp(plan), scales_loss
        # Whether no rank holds a whole gradient.
        self.is_sharded = STRATEGIES[plan.strategy].traffic == "sharded"
        if self.is_sharded and scales_loss:
            raise UsageError(
                f"the strategy {plan.strategy} cannot work with float16's GradScaler; train in "
                "bfloat16, or use strategy='allreduce'"
            )
        self.reset()

    def reset(self) -> None:
        """Drops the optimizers and hooks of an earlier run."""
        self.optimizers: list[DistributedOptimizer] = []
        self._hook_states: list[QuantizedState] = []
        # Every rank's state of each hook, from the last `consolidate`.
        self._gathered: list[Any] = []

    def ddp_arguments(self, device: torch.device) -> dict[str, Any]:
        """Returns the arguments that give DDP the plan's backend and bucket size."""
        plan, arguments = self.plan, dict[str, Any]()
        if plan.bucket_bytes is not None:
            arguments["bucket_cap_mb"] = plan.bucket_bytes / 2**20
        automatic = "gradwire" if device.type == "cpu" else dist.get_backend()
        backend = automatic if plan.backend == "auto" else plan.backend
        if backend not in dist.get_backend():
            import gradwire.backend  # noqa: F401

            # The framework has made its default group by now, and keeps that for its own calls.
            arguments["process_group"] = dist.new_group(backend=backend, timeout=timeout_of(None))
        return arguments

    def add_hook(self, ddp: DistributedDataParallel) -> None:
        """Registers the hook of the plan's wire type, if it has one."""
        if not self.plan.wire_dtype:
            return
        if ddp._comm_hooks:
            raise UsageError(
                "DDP has a communication hook already, and takes only one; remove that hook, or "
                "the plan's wire_dtype"
            )
        state, hook = state_and_hook(self.plan.wire_dtype, ddp.process_group)
        ddp.register_comm_hook(state, hook)
        if isinstance(state, QuantizedState):
            self._hook_states.append(state)

    def save_hooks_with(self, optimizer: Optimizer) -> None:
        """Puts the hooks' error feedback into the optimizer's state dict, which frameworks save."""

        def save(_: Optimizer, state: dict[str, Any]) -> None:
            if self._gathered:
                state[_HOOKS_KEY] = self._gathered

        def load(_: Optimizer, state: dict[str, Any]) -> None:
            by_rank = state.pop(_HOOKS_KEY, [])
            if len(by_rank) == dist.get_world_size():
                for hook, saved in zip(self._hook_states, by_rank[dist.get_rank()], strict=False):
                    hook.load_state_dict(saved)

        optimizer.register_state_dict_post_hook(save)
        optimizer.register_load_state_dict_pre_hook(load)
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "_gathered", []))

    def wrap(self, optimizer: Optimizer, modules: Sequence[nn.Module]) -> DistributedOptimizer:
        """Wraps an optimizer, with those of `modules` that it trains."""
        held = group_indices(optimizer)
        trained = [each for each in modules if any(p in held for p in each.parameters())]
        module = trained[0] if len(trained) == 1 else nn.ModuleList(trained)
        for earlier in [e for e in self.optimizers if not held.keys().isdisjoint(group_indices(e))]:
            self.optimizers.remove(earlier)  # of a run that failed, and is being tried again
            earlier.close()
        wrapped = DistributedOptimizer(optimizer, module, plan=self.plan)
        if not self._scales_loss:  # Lightning does not clip for an optimizer that claims this
            wrapped._step_supports_amp_scaling = False
        self.optimizers.append(wrapped)
        return wrapped

    @contextlib.contextmanager
    def _enter_on_all(self, name: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(getattr(optimizer, name)())
            yield

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self._enter_on_all("no_sync")

    def shared_weights(self) -> contextlib.AbstractContextManager[None]:
        return self._enter_on_all("shared_weights")

    def clip_sharded(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor:
        """Clips the norm of sharded gradients, which must be those of one optimizer."""
        wanted = {each for each in parameters if each.requires_grad}
        for optimizer in self.optimizers:
            if wanted == {each for each in group_indices(optimizer) if each.requires_grad}:
                return optimizer.clip_grad_norm_(max_norm)
        raise UsageError(
            f"the strategy {self.plan.strategy} clips exactly the parameters of one optimizer; "
            "give those, or use strategy='allreduce'"
        )

    def consolidate(self) -> None:
        """Gathers all ranks' state on every rank, so that any can save it. All must call it."""
        for optimizer in self.optimizers:
            optimizer.consolidate_state_dict()
        if self._hook_states:
            self._gathered = [None] * dist.get_world_size()
            dist.all_gather_object(self._gathered, [e.state_dict() for e in self._hook_states])

    def merge_workers(self) -> None:
        """Gives all ranks the same weights, without losing the steps of an unfinished period."""
        for optimizer in self.optimizers:
            if optimizer._diloco:
                optimizer._diloco.merge_workers()

    def unwrap(self) -> None:
        """Closes the wrappers, so that the modules can be trained again in any way.

        The plain optimizers then hold their whole state. All ranks must call it.
        """
        self.merge_workers()
        while self.optimizers:
            optimizer = self.optimizers.pop()
            optimizer._step_strategy.consolidate()
            optimizer.close()
