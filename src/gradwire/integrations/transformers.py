"""Makes a `transformers.Trainer` follow a plan. It trains through Accelerate, which does most."""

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


class _EndOfTraining(TrainerCallback):
    """Leaves the same weights on all ranks when training ends."""

    def __init__(self, training: PlannedTraining) -> None:
        self._training = training

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._training.end_training()


def apply_plan(trainer: Any, plan: Plan) -> None:
    if (training := accelerate.apply_plan(trainer.accelerator, plan)) is None:
        return
    # All ranks call it, and then only one saves.
    override(trainer, "_save_optimizer_and_scheduler", _consolidated, training)
    for name in ("evaluate", "predict", "save_model"):
        override(trainer, name, _with_shared_weights, training)
    trainer.add_callback(_EndOfTraining(training))
