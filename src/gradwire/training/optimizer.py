"""Defines `DistributedOptimizer`, for data-parallel training in the user's own loop."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.tracing.watched import watched_rank
from gradwire.training.checkpoint.lossy_state import KEY, LossyState
from gradwire.training.checks.deadlock import DeadlockWatchdog
from gradwire.training.checks.replicas import ReplicaChecker
from gradwire.training.checks.wrapping import all_parameters, check_alike, checked_parameters
from gradwire.training.comm_context import CommContext, Workers, from_process_group
from gradwire.training.plan import Plan, check_plan
from gradwire.training.strategies.base import Strategy
from gradwire.training.strategies.diloco import DiLoCo
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.training.strategies.unsynchronised import Unsynchronised
from gradwire.training.tensors import group_indices, match_layouts, move_state_to_devices

_PARAMETERS_FIXED = "a wrapped optimizer's parameters cannot change; change them, then wrap"


def _parameter_ids(optimizer: Optimizer) -> list[list[int]]:
    """Returns the identities of the parameters in each parameter group."""
    return [[*map(id, group["params"])] for group in optimizer.param_groups]


def _release(contexts: list[CommContext], hooks: list[Any], together: bool = False) -> None:
    """Removes a wrapper's hooks and closes its connections."""
    for hook in hooks:
        hook.remove()
    for context in contexts:
        context.wait_for_jobs()
        context.close(together)


def _refuse_join(**_: Any) -> NoReturn:
    raise UsageError(
        "a DistributedOptimizer does not work under Join; give every rank the same number of "
        "batches, as DistributedSampler does, or let a rank that has run out call zero_grad() "
        "and step() for each batch that the others still have"
    )


class DistributedOptimizer(Optimizer):
    """Wraps `optimizer` so that every rank's `module` follows the mean gradient, in place of DDP.

    Creating one copies rank 0's weights to the other ranks. All ranks must create it together, and
    must all call `step`, `clip_grad_norm_`, `consolidate_state_dict` and each backward pass outside
    `no_sync`.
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
        plan = plan or Plan(strategy=strategy or Plan.strategy)
        self._wrap(optimizer, module, plan, lambda: from_process_group(process_group), Workers())
        for context in self._contexts:
            if context.comm.size > 1 and context.can_abort:
                self._hooks.insert(0, DeadlockWatchdog(context))

    @classmethod
    def _on_group(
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
        """Checks the arguments, connects to the ranks that `join` returns, and adds the hooks."""
        everything = all_parameters(optimizer, module)
        named = checked_parameters(optimizer, module, plan)
        self._optimizer, self._module = optimizer, module
        self._frozen = {name: p for name, p in everything.items() if not p.requires_grad}
        self._parameter_ids = _parameter_ids(optimizer)
        group, tensors = join(), everything | dict(module.named_buffers())
        check_alike(group, plan, optimizer, tensors)
        device = next(iter(named.values())).device
        self._context = context = CommContext(group, plan.backend, device, workers)
        # The `remove()` method of each is called when the wrapper is garbage collected.
        self._hooks: list[Any] = []
        self._contexts = [context]
        self._finalizer = weakref.finalize(self, _release, self._contexts, self._hooks)
        context.broadcast([*tensors.values()])
        self._step_strategy: Strategy | Unsynchronised
        self._diloco: DiLoCo | None = None
        spec = STRATEGIES[plan.strategy]
        if spec.traffic != "sharded":
            move_state_to_devices(optimizer)
        if spec.has_outer_optimizer:
            self._diloco = diloco = spec.load()(context, optimizer, module, named, plan)
            # From here on, "the ranks" are those of this worker.
            self._context, self._step_strategy = diloco.worker_context, diloco.inner
            self._contexts.append(self._context)
            self._hooks.append(diloco.loading)
            feedback = diloco.outer.feedback
            # A GradScaler then calls `step` even after an overflow, which only some workers have.
            self._step_supports_amp_scaling = True
        else:
            self._step_strategy = strategy = spec.load()(context, optimizer, named, plan)
            feedback = strategy.feedback
        self._hooks += self._step_strategy.hooks
        lengths, is_lossy = [each.numel() for each in named.values()], feedback or self._diloco
        self._lossy = (
            LossyState(context, feedback, self._diloco, plan, lengths) if is_lossy else None
        )
        self._checker = ReplicaChecker(self._context, optimizer, module, named)
        # Whether the optimizer's state came from the user since the last step.
        self._new_state, self._state_entries = True, 0

    def __getattr__(self, name: str) -> Any:
        """Forwards `param_groups`, `state`, `defaults` and the hooks to the wrapped optimizer."""
        if name == "_optimizer" or name.startswith(("__", "_step_supports")):
            raise AttributeError(name)
        return _refuse_join if name == "join_hook" else getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        forwarded = name in ("param_groups", "state", "defaults")
        object.__setattr__(self._optimizer if forwarded else self, name, value)
        if name == "state":
            self._new_state = True

    def __getstate__(self) -> dict[str, Any]:
        raise UsageError(
            "a DistributedOptimizer cannot be pickled or copied; save its state_dict()"
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights with the mean gradient.

        Afterwards every rank has the same weights, and rank 0's buffers. With `diloco`, that holds
        among the ranks of a worker.
        """
        edited = self._begin_step(closure is not None)
        is_finite = self._unscale_gradients()
        loss = self._step_strategy.update(closure, self._average_and_check) if is_finite else None
        self._end_step(edited)
        return loss

    # torch.compile may trace the wrapped optimizer's step, but not what surrounds it.
    @_disable_dynamo
    def _begin_step(self, has_closure: bool) -> bool:
        """Prepares a step. Returns whether a closure delays the check of edited weights."""
        if not self._finalizer.alive:
            raise UsageError("the optimizer is closed; wrap the plain one again to go on training")
        if rank := watched_rank():
            rank.log.optimizer_begins(id(self))
        if self._lossy:
            self._lossy.gathered = None
        if self._diloco:
            self._diloco.before_step()
        self._checked = self._weights_checked = False
        self._new_state |= len(self._step_strategy.local_state()) != self._state_entries
        return has_closure and self._checker.weights_were_edited()

    @_disable_dynamo
    def _unscale_gradients(self) -> bool:
        """Does what a GradScaler has left to `step`. Returns whether the update may go ahead."""
        if (found_inf := vars(self).get("found_inf")) is None:
            return True
        if not found_inf and (scale := vars(self).get("grad_scale")) is not None:
            gradients = [p.grad for p in group_indices(self._optimizer) if p.grad is not None]
            torch._foreach_div_(gradients, scale.reshape(()))
        return not found_inf

    @_disable_dynamo
    def _average_and_check(self, with_weights: bool) -> None:
        """Finishes averaging the gradients, and raises on every rank if the replicas differ."""
        strategy = self._step_strategy
        strategy.finish_averaging()
        problem = self._changed_parameters() or strategy.adapt_to_parameters()
        gradients = strategy.gradients()
        self._new_state = self._checker.check(problem, gradients, self._new_state, with_weights)
        self._checked, self._weights_checked = True, with_weights

    def _changed_parameters(self) -> str | None:
        """Returns an error message if the parameters to train are not those that were wrapped."""
        if _parameter_ids(self._optimizer) != self._parameter_ids:
            return _PARAMETERS_FIXED
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                return f"{name} was frozen when it was wrapped; drop this wrapper and wrap again"
        return None

    @_disable_dynamo
    def _end_step(self, edited: bool) -> None:
        """Broadcasts rank 0's buffers, and runs the checks that could not run before the update."""
        context, checker = self._context, self._checker
        if not self._checked:  # an optimizer need not call its closure
            self._average_and_check(False)
        self._step_strategy.reset_round()
        context.calls.steps += 1
        for each in self._contexts:
            each.training_thread = threading.get_ident()
        context.broadcast(checker.buffers)
        if self._diloco:
            self._diloco.after_step()
        checker.record_weights()
        new_state, self._new_state = self._new_state, False
        self._state_entries = len(self._step_strategy.local_state())
        # Optimizer states that differ between the ranks show only in the weights after a step.
        if new_state or not self._weights_checked:
            checker.check_weights(in_full=edited, is_due=new_state)
        if rank := watched_rank():
            rank.log.optimizer_ends(id(self))

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of the wrapped optimizer's parameters."""
        self._step_strategy.reset_round()
        self._step_strategy.zero_grad(set_to_none)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Makes backward passes inside the block only accumulate this rank's gradients.

        The next backward pass outside it, or `step`, averages them.
        """
        before, self._step_strategy.sync_enabled = self._step_strategy.sync_enabled, False
        try:
            yield
        finally:
            self._step_strategy.sync_enabled = before

    @_disable_dynamo
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Limits the 2-norm of its parameters' mean gradient. Returns the norm before clipping."""
        self._step_strategy.finish_averaging()
        return self._step_strategy.clip(float(max_norm))

    def shared_weights(self) -> AbstractContextManager[None]:
        """Makes the module hold the weights that all ranks share, to evaluate or save them.

        With `diloco` those are of the last synchronisation. Other strategies always hold them. It
        does not communicate, so one rank may use it alone.
        """
        return self._diloco.shared_weights() if self._diloco else nullcontext()

    def consolidate_state_dict(self) -> None:
        """Gathers the optimizer's state, so that any rank's `state_dict` is that of all ranks.

        That holds until the next step. It is needed where the ranks hold different state: with
        `ps`, `diloco`, or a quantised wire type.
        """
        self._step_strategy.consolidate()
        if self._lossy:
            self._lossy.consolidate()

    def state_dict(self) -> dict[str, Any]:
        """Returns the wrapped optimizer's ordinary state dict. One rank may call it alone.

        A lossy option adds its own state, under the key "gradwire".
        """
        state = self._optimizer.state_dict()
        return state | {KEY: self._lossy.state_dict()} if self._lossy else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state dict on every rank. With `diloco`, that sets the worker's weights too."""
        if self._lossy:
            self._lossy.check_fits(state_dict.get(KEY))
        self._optimizer.load_state_dict({k: each for k, each in state_dict.items() if k != KEY})
        match_layouts(self._optimizer)  # a file does not keep memory formats
        if self._lossy:
            self._lossy.load_state_dict(state_dict.get(KEY))
        self._new_state = True

    def close(self) -> None:
        """Removes its hooks from the module, and closes its connections. All ranks must call it.

        Garbage collection does the same, except that it has to leave NCCL's connections open.
        """
        if self._finalizer.detach():
            _release(self._contexts, self._hooks, together=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises a UsageError, because the parameters are fixed once the optimizer is wrapped."""
        raise UsageError(_PARAMETERS_FIXED)
