"""Makes a Lightning `Trainer` follow a plan, by changing the methods of its `DDPStrategy`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from gradwire.errors import UsageError
from gradwire.integrations.planned_training import PlannedTraining, override
from gradwire.training.plan import Plan
from gradwire.training.tensors import group_indices

Original = Callable[..., Any]


class _Adapter:
    """Holds the methods that take the place of one strategy's own."""

    def __init__(self, strategy: Any, training: PlannedTraining) -> None:
        self._strategy, self._training = strategy, training
        self._validation = contextlib.ExitStack()

    def configure_ddp(self, original: Original) -> None:
        strategy, training = self._strategy, self._training
        training.reset()
        if not training.keeps_ddp:
            return
        theirs = strategy._ddp_kwargs
        strategy._ddp_kwargs = theirs | training.ddp_arguments(strategy.root_device)
        try:
            original()
        finally:
            strategy._ddp_kwargs = theirs
        training.add_hook(strategy.model)

    def setup_optimizers(self, original: Original, trainer: Any) -> None:
        original(trainer)
        strategy, training = self._strategy, self._training
        if training.keeps_ddp:
            training.save_hooks_with(strategy.optimizers[0])
        else:
            modules = [strategy.lightning_module]
            strategy.optimizers = [training.wrap(each, modules) for each in strategy.optimizers]

    def block_backward_sync(self, original: Original) -> Any:
        return original() if self._training.keeps_ddp else self._training.no_sync()

    def clip_grad_by_norm(self, _: Original, optimizer: Optimizer, clip_val: float) -> None:
        self._training.clip_sharded(group_indices(optimizer), clip_val)

    def optimizer_state(self, original: Original, optimizer: Optimizer) -> Any:
        if self._training.keeps_ddp:  # Lightning itself consolidates an optimizer that can be
            self._training.consolidate()
        return original(optimizer)

    def lightning_module_state_dict(self, original: Original) -> Any:
        if not any(each._diloco for each in self._training.optimizers):
            return original()
        with self._training.shared_weights():
            return tree_map_only(Tensor, Tensor.clone, original())

    def on_validation_start(self, original: Original) -> None:
        original()
        self._validation.enter_context(self._training.shared_weights())

    def on_validation_end(self, original: Original) -> None:
        self._validation.close()
        original()

    def _after_batch(self, trainer: Any, *_: object) -> None:
        """Gives all ranks the same weights before the last validation and the last checkpoint."""
        ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if ends_last_epoch or 0 <= trainer.max_steps <= trainer.global_step:
            self._training.merge_workers()

    def _after_training(self, *_: object) -> None:
        self._training.merge_workers()

    def on_train_end(self, original: Original) -> None:
        strategy = self._strategy
        if not self._training.keeps_ddp:
            self._training.unwrap()
            strategy.optimizers = [each._optimizer for each in strategy.optimizers]
        original()

    def teardown(self, original: Original) -> None:
        """Keeps Lightning from moving the optimizers' state, which may be spread over the ranks."""
        self._validation.close()
        strategy = self._strategy
        optimizers = strategy._optimizers
        strategy._optimizers = [] if self._training.is_sharded else optimizers
        try:
            original()
        finally:
            strategy._optimizers = optimizers


def apply_plan(trainer: Any, plan: Plan) -> None:
    strategy = trainer.strategy
    if trainer.world_size == 1:
        return
    if not hasattr(strategy, "configure_ddp") or hasattr(strategy, "deepspeed_engine"):
        raise UsageError(
            f"a plan changes or replaces DDP, and this job uses {type(strategy).__name__}; give "
            'the Trainer strategy="ddp"'
        )
    if "configure_ddp" in vars(strategy):
        raise UsageError("this Trainer has a plan already; call apply_plan once, before fit")
    precision = strategy.precision_plugin
    training = PlannedTraining(plan, scales_loss=getattr(precision, "scaler", None) is not None)
    adapter = _Adapter(strategy, training)
    for name in vars(_Adapter):
        if hasattr(strategy, name) and not name.startswith("_"):
            override(strategy, name, getattr(adapter, name))
    if training.is_sharded:
        override(precision, "clip_grad_by_norm", adapter.clip_grad_by_norm)
    is_old_name = isinstance(trainer, getattr(sys.modules.get("pytorch_lightning"), "Trainer", ()))
    package = sys.modules["pytorch_lightning" if is_old_name else "lightning.pytorch"]
    hooks = {"on_train_batch_end": adapter._after_batch, "on_train_end": adapter._after_training}
    # It goes first, since the user's own callbacks may export the model.
    trainer.callbacks.insert(0, package.callbacks.LambdaCallback(**hooks))
