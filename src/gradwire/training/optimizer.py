"""Data-parallel training in the user's own loop."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.training.checks.deadlock import DeadlockWatchdog
from gradwire.training.checks.replicas import ReplicaChecker
from gradwire.training.checks.wrapping import agree, all_parameters, checked_parameters
from gradwire.training.comm_context import CommContext, Workers, group_like
from gradwire.training.plan import Plan, check_plan
from gradwire.training.strategies.base import Strategy
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.training.tensors import match_state_layout

_FIXED = "a wrapped optimizer's parameters cannot change; change them, then wrap"


def _members(optimizer: Optimizer) -> list[list[int]]:
    return [[*map(id, group["params"])] for group in optimizer.param_groups]


def _end(context: CommContext, hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
    context.close()


def _refuse_join(**_: Any) -> NoReturn:
    raise UsageError(
        "a DistributedOptimizer does not work under Join; give every rank the same number of "
        "batches, as DistributedSampler does, or let a rank that has run out call zero_grad() "
        "and step() for each batch that the others still have"
    )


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
        check_plan(plan)
        if plan and strategy not in (None, plan.strategy):
            raise UsageError(f"the plan's strategy is {plan.strategy}, not {strategy}; give one")
        plan = plan or Plan(strategy=strategy or "allreduce")
        self._wrap(optimizer, module, plan, lambda: group_like(process_group), Workers())
        if self._context.comm.size > 1 and self._context.can_interrupt:
            self._hooks.append(DeadlockWatchdog(self._context))

    @classmethod
    def _among(
        cls, group: Group, optimizer: Optimizer, module: nn.Module, plan: Plan, workers: Workers
    ) -> Self:
        """Wraps an optimizer on ranks that we started, which have no torch.distributed group."""
        wrapped = cls.__new__(cls)
        wrapped._wrap(optimizer, module, plan, lambda: group, workers)
        return wrapped

    def _wrap(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        plan: Plan,
        join: Callable[[], Group],
        workers: Workers,
    ) -> None:
        everything = all_parameters(optimizer, module)
        named = checked_parameters(optimizer, module, plan)
        self._optimizer, self._module = optimizer, module
        self._frozen = {name: p for name, p in everything.items() if not p.requires_grad}
        self._members = _members(optimizer)
        group, tensors = join(), everything | dict(module.named_buffers())
        agree(group, plan, optimizer, tensors)
        self._context = context = CommContext(
            group, plan.backend, next(iter(named.values())).device, workers
        )
        # Whatever has to be removed when the wrapper goes.
        self._hooks: list[Any] = []
        self._close = weakref.finalize(self, _end, context, self._hooks)
        context.copy_from_first([*tensors.values()])
        self._strategy: Strategy = STRATEGIES[plan.strategy].load()(context, optimizer, named, plan)
        self._hooks += self._strategy.hooks
        self._checker = ReplicaChecker(context, optimizer, module, named)
        # Whether the optimizer's state came from the user since the last step.
        self._new_state, self._state_entries = True, 0

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the wrapped optimizer's."""
        if name == "_optimizer" or name.startswith(("__", "_step_supports")):
            raise AttributeError(name)
        return _refuse_join if name == "join_hook" else getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        theirs = name in ("param_groups", "state", "defaults")
        object.__setattr__(self._optimizer if theirs else self, name, value)
        if name == "state":
            self._new_state = True

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(
            "a DistributedOptimizer cannot be pickled or copied; save its state_dict()"
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Afterwards every rank has the same weights, and rank 0's buffers."""
        edited = self._begin_step(closure is not None)
        loss = self._strategy.update(closure, self._average_and_check)
        self._end_step(edited)
        return loss

    # torch.compile may trace the wrapped optimizer's step, but not what surrounds it.
    @_disable_dynamo
    def _begin_step(self, has_closure: bool) -> bool:
        """Returns whether the user has edited weights that may be checked only after the step."""
        self._checked = self._weights_checked = False
        self._new_state |= len(self._strategy.held_state()) != self._state_entries
        return has_closure and self._checker.weights_were_edited()

    @_disable_dynamo
    def _average_and_check(self, with_weights: bool) -> None:
        strategy = self._strategy
        strategy.complete()
        refusal = self._changed_members() or strategy.follow_parameters()
        gradients = strategy.gradients()
        self._new_state = self._checker.check(refusal, gradients, self._new_state, with_weights)
        self._checked, self._weights_checked = True, with_weights

    def _changed_members(self) -> str | None:
        """Returns a refusal if there are other parameters to train than when it was wrapped."""
        if _members(self._optimizer) != self._members:
            return _FIXED
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                return f"{name} was frozen when it was wrapped; drop this wrapper and wrap again"
        return None

    @_disable_dynamo
    def _end_step(self, edited: bool) -> None:
        context, checker = self._context, self._checker
        if not self._checked:  # an optimizer need not call its closure
            self._average_and_check(False)
        self._strategy.expect_round()
        context.calls.steps += 1
        context.training_thread = threading.get_ident()
        context.copy_from_first(checker.buffers)
        checker.note_weights()
        new_state, self._new_state = self._new_state, False
        self._state_entries = len(self._strategy.held_state())
        # States that differ show only in the weights that they give.
        if new_state or not self._weights_checked:
            checker.check_weights(in_full=new_state or edited)

    @_disable_dynamo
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

    @_disable_dynamo
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Limits the 2-norm of its parameters' mean gradient. Returns the norm before."""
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
        match_state_layout(self._optimizer)  # which a file does not keep
        self._new_state = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise UsageError(_FIXED)
