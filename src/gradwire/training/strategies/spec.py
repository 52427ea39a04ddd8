"""Describes a strategy to everything that needs to know of it, without importing torch."""

import pkgutil
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

Option = Literal["algorithm", "bucket_bytes", "wire_dtype", "all_reduce_alg", "sync_every"]

# What a step sends.
Traffic = Literal[
    # The gradients are all-reduced in buckets.
    "allreduce",
    # The gradients are reduce-scattered in shards, and the new weights are all-gathered.
    "sharded",
    # The gradients all go to rank 0, and only then come back.
    "central",
    # The gradients are all-reduced, and each rank broadcasts the weights that it updated.
    "allreduce+broadcast",
    # Each micro-batch all-gathers the weights twice, and reduce-scatters the gradients.
    "fsdp",
    # As "fsdp" inside each host, and then each shard is all-reduced between the hosts.
    "hsdp",
    # Two thin factors of each matrix of gradients are all-reduced.
    "low rank",
]


@dataclass(frozen=True)
class StrategySpec:
    """Describes one way to keep replicas in step, for plans, benchmarks and reports."""

    name: str
    # The class that implements it, as "module:class". None if it can only be predicted.
    factory: str | None
    _: KW_ONLY
    # "ours" is a `Strategy` that a plan can name, "torch" is one of PyTorch's own to compare with,
    # and "none" does not synchronise at all.
    kind: Literal["ours", "torch", "none"] = "ours"
    options: tuple[Option, ...] = ("bucket_bytes", "wire_dtype")
    tunable: bool = True
    # Whether it trains another model than the mean gradient would. It then runs only when named.
    lossy: bool = False
    # Whether it sends while the backward pass is still running.
    overlaps: bool = True
    traffic: Traffic = "allreduce"
    # What the ranks divide among them: the optimizer's state (evenly, or as whole tensors), or
    # the weights and gradients too, among all ranks or among those of a host.
    shards: Literal[
        "nothing", "optimizer", "optimizer by tensor", "everything", "everything in a host"
    ] = "nothing"
    # Whether one process does the work of all ranks, with all their cores.
    one_process: bool = False
    # For one of PyTorch's own: the line that a user writes besides DistributedDataParallel.
    extra_code: str = ""

    @property
    def synchronises(self) -> bool:
        return self.kind != "none"

    @property
    def has_outer_optimizer(self) -> bool:
        """Returns whether the workers train apart, and synchronise only every few steps."""
        return "sync_every" in self.options

    @property
    def is_unsynchronised_baseline(self) -> bool:
        """Returns whether it shows how fast the same ranks would be without communication."""
        return self.kind == "none" and not self.one_process

    def load(self) -> Any:
        """Imports and returns the class that implements it."""
        assert self.factory
        return pkgutil.resolve_name(self.factory)
