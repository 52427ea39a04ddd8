"""Gives a plan to Hugging Face's `Trainer`, to Accelerate or to Lightning, with one call.

gradwire.integrations.apply_plan(trainer, gradwire.Plan(strategy="ps"))
"""

import sys
from importlib import import_module

from gradwire.errors import UsageError
from gradwire.training.plan import Plan

__all__ = ["apply_plan"]

# The module and the class of each framework's main object, and the adapter for it.
_ADAPTERS = [
    ("transformers.trainer", "Trainer", "transformers"),
    ("accelerate", "Accelerator", "accelerate"),
    ("lightning.pytorch", "Trainer", "lightning"),
    ("pytorch_lightning", "Trainer", "lightning"),
]


def apply_plan(trainer: object, plan: Plan) -> None:
    """Makes a `transformers.Trainer`, an `Accelerator` or a Lightning `Trainer` follow the plan.

    Call it on every rank, before `train`, `prepare` or `fit`. The strategy `allreduce` keeps the
    framework's DDP, with the plan's backend, bucket size and wire type. Any other replaces it.
    """
    if not isinstance(plan, Plan):
        raise UsageError("plan must be a gradwire.Plan; read a file with Plan.load(path)")
    for module, name, adapter in _ADAPTERS:
        if module in sys.modules and isinstance(trainer, getattr(sys.modules[module], name)):
            import_module(f"{__name__}.{adapter}").apply_plan(trainer, plan)
            return
    raise UsageError(
        f"a plan cannot be applied to a {type(trainer).__name__}; give a Trainer of transformers "
        "or Lightning, or an Accelerator. In your own loop, use gradwire.DistributedOptimizer"
    )
