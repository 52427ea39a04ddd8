"""Makes an `accelerate.Accelerator` follow a plan."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accelerate import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gradwire.errors import UsageError
from gradwire.integrations.planned_training import PlannedTraining, override
from gradwire.training.optimizer import DistributedOptimizer
from gradwire.training.plan import Plan
from gradwire.training.tensors import group_indices

Original = Callable[..., Any]


def _set_inner_optimizer(outer: Any, optimizer: Optimizer) -> None:
    """Makes an `AcceleratedOptimizer` wrap `optimizer`.

    It runs the constructor again, since that stores the inner optimizer's `step`.
    """
    type(outer).__init__(outer, optimizer, False, outer.scaler)


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    """Returns the DDP module that `model` is, or is compiled from, or else None."""
    inner = getattr(model, "_orig_mod", model)
    return inner if isinstance(inner, DistributedDataParallel) else None


def _set_prepared_flag(model: Any, is_prepared: bool) -> None:
    """Sets the flag that makes Accelerate's `prepare` skip a model, unless the model is in DDP.

    Accelerate leaves that flag even on a model that it has not wrapped. No accelerator would then
    ever wrap it in DDP, and each rank would train its own copy without any error.
    """
    if ddp_of(model) is None:
        model._is_accelerate_prepared = is_prepared


class Adapter:
    """Holds the methods that take the place of one accelerator's own."""

    def __init__(self, accelerator: Any, training: PlannedTraining) -> None:
        self._accelerator, self.training = accelerator, training
        # The optimizer whose state dict holds that of the hooks.
        self._saves_hooks: object = None

    def prepare_model(
        self,
        original: Original,
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        accelerator, training = self._accelerator, self.training
        wants_ddp = training.keeps_ddp and not evaluation_mode
        _set_prepared_flag(model, not wants_ddp and model in accelerator._models)
        if not wants_ddp or getattr(model, "_is_accelerate_prepared", False):
            # This mode does all but wrap the model in DDP.
            prepared = original(model, device_placement, evaluation_mode=True)
            _set_prepared_flag(prepared, False)
            return prepared
        theirs = accelerator.ddp_handler
        accelerator.ddp_handler = ours = copy.copy(theirs or DistributedDataParallelKwargs())
        arguments = ours.to_kwargs() | training.ddp_arguments(accelerator.device)
        ours.to_kwargs = lambda: arguments
        try:
            prepared = original(model, device_placement)
        finally:
            accelerator.ddp_handler = theirs
        if (ddp := ddp_of(prepared)) is not None:
            training.add_hook(ddp)
        return prepared

    def wrap_optimizers(self) -> None:
        """Wraps each prepared optimizer whose model has been prepared too."""
        accelerator, training = self._accelerator, self.training
        if training.keeps_ddp:
            for outer in accelerator._optimizers[:1]:
                if outer.optimizer is not self._saves_hooks:
                    self._saves_hooks = outer.optimizer
                    training.save_hooks_with(outer.optimizer)
            return
        prepared = {each for model in accelerator._models for each in model.parameters()}
        for outer in accelerator._optimizers:
            is_new = not isinstance(outer.optimizer, DistributedOptimizer)
            if is_new and not prepared.isdisjoint(group_indices(outer)):
                wrapped = training.wrap(outer.optimizer, accelerator._models)
                _set_inner_optimizer(outer, wrapped)
                outer.shared_weights = training.shared_weights

    def end_training(self) -> None:
        """Gives the accelerator its plain optimizers back. More training wraps them again."""
        self.training.unwrap()
        for outer in self._accelerator._optimizers:
            if isinstance(outer.optimizer, DistributedOptimizer):
                _set_inner_optimizer(outer, outer.optimizer._optimizer)

    def prepare(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        for model in self._accelerator._models:
            _set_prepared_flag(model, False)
        if any(isinstance(each, nn.Module | Optimizer) for each in args):
            self.wrap_optimizers()
        return prepared

    def backward(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """Runs the backward pass, and refuses a model whose gradients nothing would average."""
        self.wrap_optimizers()  # they may have come through `prepare_optimizer`
        original(*args, **kwargs)
        if self.training.keeps_ddp:
            return
        wrapped = {part for each in self.training.optimizers for part in each._module.modules()}
        for model in self._accelerator._models:
            if model not in wrapped and any(p.grad is not None for p in model.parameters()):
                raise UsageError(
                    f"nothing would synchronise the {type(model).__name__}; give its optimizer to "
                    "accelerator.prepare too"
                )

    @contextlib.contextmanager
    def no_sync(self, original: Original, model: nn.Module) -> Iterator[None]:
        self.wrap_optimizers()
        with original(model), self.training.no_sync():
            yield

    def clip_grad_norm_(
        self, _: Original, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        if norm_type != 2:
            raise UsageError("sharded gradients have only a 2-norm; use strategy='allreduce'")
        return self.training.clip_sharded(parameters, max_norm)


def apply_plan(accelerator: Any, plan: Plan) -> Adapter | None:
    """Changes the accelerator's methods. With one process there is nothing to do."""
    if accelerator.num_processes == 1:
        return None
    kind, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
    if not kind.startswith("MULTI_") or (parallelism and parallelism.non_data_parallel_size > 1):
        raise UsageError(f"a plan changes or replaces DDP, and this job uses {kind}; use plain DDP")
    if accelerator._models or "prepare" in vars(accelerator):
        raise UsageError("the plan comes too late; call apply_plan once, before prepare or train")
    training = PlannedTraining(plan, scales_loss=accelerator.scaler is not None)
    adapter = Adapter(accelerator, training)
    names = ["prepare_model", "prepare", "backward", "no_sync"]
    for name in names + ["clip_grad_norm_"] * training.is_sharded:
        override(accelerator, name, getattr(adapter, name))
    accelerator.register_save_state_pre_hook(lambda *_: training.consolidate())
    return adapter
