"""Which ways to train a run compares."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from gradwire.comm.backends.registry import TORCH_BACKENDS
from gradwire.comm.connect import core_missing
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.cases import PoolFactory
from gradwire.launch.pool import LaunchConfig
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import ALONE, STOCK


@dataclass(frozen=True)
class TrainConfig:
    strategy: str
    # For a strategy that is not ours, only its backend and bucket size count.
    plan: Plan
    ranks: int
    source: PoolFactory
    settings: dict[str, object] = field(default_factory=dict)


def stock_backend(launch: LaunchConfig) -> str:
    """What torch's users run on."""
    return "nccl" if launch.device == "cuda" else "gloo"


def auto_backend(launch: LaunchConfig) -> str:
    return stock_backend(launch) if launch.device == "cuda" or core_missing() else "gradwire"


def _plans_for(strategy: str, backend: str, plans: list[Plan]) -> Iterator[Plan]:
    stock = strategy in STOCK
    for plan in plans if not stock or backend in TORCH_BACKENDS else ():
        yield Plan(
            strategy="allreduce" if stock else strategy,
            backend=backend,
            algorithm=plan.algorithm if strategy == "allreduce" else "native",
            bucket_bytes=plan.bucket_bytes,
            wire_dtype=None if stock else plan.wire_dtype,
        )


def configs(
    selection: BackendSelection,
    strategies: list[str],
    plans: list[Plan],
    counts: list[int],
    stock: str | None,
) -> list[TrainConfig]:
    """Every combination that makes sense. With `stock`, DDP runs on that backend alone."""
    found = []
    for ranks, strategy in product(counts, strategies):
        if strategy in ALONE:
            found.append(TrainConfig(strategy, Plan(), ranks, selection.home))
            continue
        forced = stock if strategy in STOCK else None
        tried = [
            TrainConfig(strategy, plan, ranks, choice.source, choice.settings)
            for choice in ([BackendChoice(forced, selection.home)] if forced else selection.choices)
            for plan in dict.fromkeys(_plans_for(strategy, choice.backend, plans))
        ]
        if not tried:
            raise UsageError(f"{strategy} needs one of {', '.join(TORCH_BACKENDS)} in --backend")
        found += tried
    return found
