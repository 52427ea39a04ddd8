"""Makes a `transformers.Trainer` follow a plan, mostly through the `Accelerator` that it uses."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from gradwire.integrations import accelerate
from gradwire.integrations.planned_training import PlannedTraining, override
from gradwire.training.plan import Plan


def _consolidated(training: PlannedTraining, original: Callable[..., Any], *args: Any) -> Any:
    training.consolidate()
    return original(*args)


def _with_shared_weights(
    training: PlannedTraining, original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with training.shared_weights():
        return original(*args, **kwargs)


def _train(trainer: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs `train`, and makes it prepare the model again if that has only been compiled.

    `Trainer` takes any wrapper for DDP, and would skip the step at which the plan is applied.
    """
    if accelerate.ddp_of(trainer.model_wrapped) is None:
        trainer.model_wrapped = trainer.model
    return original(*args, **kwargs)


class _EndOfTraining(TrainerCallback):
    """Gives all ranks the same weights before the last evaluation and the last checkpoint."""

    def __init__(self, adapter: accelerate.Adapter) -> None:
        self._adapter = adapter

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._adapter.training.merge_workers()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop:
            self._adapter.training.merge_workers()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._adapter.end_training()


def apply_plan(trainer: Any, plan: Plan) -> None:
    if (adapter := accelerate.apply_plan(trainer.accelerator, plan)) is None:
        return
    override(trainer, "train", _train, trainer)
    # All ranks call it, and then only one saves.
    override(trainer, "_save_optimizer_and_scheduler", _consolidated, adapter.training)
    for name in ("evaluate", "predict", "save_model"):
        override(trainer, name, _with_shared_weights, adapter.training)
    # It goes first, since the user's own callbacks may export the model.
    trainer.callback_handler.callbacks.insert(0, _EndOfTraining(adapter))
