"""Measures, explains and cuts the cost of communication in data-parallel training.

The names in `__all__`, here and in `gradwire.hooks` and `gradwire.integrations`, are the public
interface. Everything else is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gradwire.errors import (
    GradwireError,
    MismatchError,
    RankError,
    UnavailableError,
    UsageError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from gradwire.results.loading import load_result
    from gradwire.training.optimizer import DistributedOptimizer
    from gradwire.training.plan import Plan
    from gradwire.training.replica import Replica
    from gradwire.training.sgd.driver import DistributedSGD

__all__ = [
    "DistributedOptimizer",
    "DistributedSGD",
    "GradwireError",
    "MismatchError",
    "Plan",
    "RankError",
    "Replica",
    "UnavailableError",
    "UsageError",
    "WaitTimeoutError",
    "load_result",
]

# These are imported on first use, so that `gradwire --help` does not have to load torch.
_LAZY_MODULES = {
    "DistributedOptimizer": "training.optimizer",
    "DistributedSGD": "training.sgd.driver",
    "Plan": "training.plan",
    "Replica": "training.replica",
    "load_result": "results.loading",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(import_module(f"gradwire.{_LAZY_MODULES[name]}"), name)
    if name in ("hooks", "integrations"):
        return import_module(f"gradwire.{name}")
    raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
