"""Lists the ways to train that a run compares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gradwire.comm.backends.registry import TORCH_BACKENDS
from gradwire.comm.connect import core_missing
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.cases import PoolFactory
from gradwire.launch.config import LaunchConfig
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import STRATEGIES, has_lossy_peers
from gradwire.training.strategies.spec import StrategySpec


@dataclass(frozen=True)
class TrainConfig:
    """Holds one way to train: a strategy, its plan, and the ranks to run it on."""

    strategy: StrategySpec
    # For a strategy that is not ours, only its backend, bucket size and wire type count.
    plan: Plan
    ranks: int
    factory: PoolFactory
    library: str = ""
    # The stage of a tuning run that it belongs to.
    stage: str = ""


def torch_backend(launch: LaunchConfig) -> str:
    """Returns PyTorch's usual backend: nccl on CUDA, and gloo otherwise."""
    return "nccl" if launch.device == "cuda" else "gloo"


def auto_backend(launch: LaunchConfig) -> str:
    """Returns the backend that `Plan(backend="auto")` stands for on this machine."""
    return torch_backend(launch) if launch.device == "cuda" or core_missing() else "gradwire"


def _plans_for(
    strategy: StrategySpec, backend: str, plans: list[Plan], outer: dict[str, Any]
) -> Iterator[Plan]:
    """Yields the plans for this strategy and backend, less the options that it does not take."""
    if strategy.kind == "torch" and backend not in TORCH_BACKENDS:
        return
    for plan in plans:
        own = Plan(
            strategy=strategy.name if strategy.kind == "ours" else Plan.strategy,
            backend=backend,
            algorithm=plan.algorithm if "algorithm" in strategy.options else Plan.algorithm,
            bucket_bytes=plan.bucket_bytes if "bucket_bytes" in strategy.options else None,
            wire_dtype=plan.wire_dtype if "wire_dtype" in strategy.options else None,
            **outer if strategy.has_outer_optimizer else {},
        )
        if strategy.kind == "torch":  # it keeps a row without a hook
            yield replace(own, wire_dtype=None)
        yield own


def configs(
    selection: BackendSelection,
    strategies: list[str],
    plans: list[Plan],
    counts: list[int],
    ddp_backend: str | None,
    **outer: Any,
) -> list[TrainConfig]:
    """Returns every valid combination. With `ddp_backend`, PyTorch's strategies use only that.

    `outer` has the fields of a plan that are for the outer optimizer.
    """
    plans_by_name = dict.fromkeys(strategies, plans)
    if has_lossy_peers(strategies, [plan.wire_dtype for plan in plans]):
        plans_by_name["ddp"] = [Plan(wire_dtype="float16"), *plans]
        plans_by_name.setdefault("powersgd", plans)
    found = []
    for ranks, strategy in product(counts, map(STRATEGIES.__getitem__, plans_by_name)):
        if not strategy.synchronises:
            found.append(TrainConfig(strategy, Plan(), ranks, selection.main_pool))
            continue
        forced = ddp_backend if strategy.kind == "torch" else None
        tried = [
            TrainConfig(strategy, plan, ranks, choice.factory, choice.library)
            for choice in (
                [BackendChoice(forced, selection.main_pool)] if forced else selection.choices
            )
            for plan in dict.fromkeys(
                _plans_for(strategy, choice.backend, plans_by_name[strategy.name], outer)
            )
        ]
        if not tried:
            raise UsageError(
                f"{strategy.name} needs one of {', '.join(TORCH_BACKENDS)} in --backend"
            )
        found += tried
    return found
