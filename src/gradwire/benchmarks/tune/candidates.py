"""What `tune` may try, in the order of its promise."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from gradwire.comm.backends.registry import TORCH_BACKENDS
from gradwire.harness.workload import Workload
from gradwire.training.buckets import assign_buckets
from gradwire.training.plan import Plan
from gradwire.training.shards import SHARD_BYTES, split_shards
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.units import DTYPE_BYTES

_BUCKETS = [mebibytes * 2**20 for mebibytes in (4, 64, 1, 16, 256)]


class Candidate(NamedTuple):
    # `ddp`, or the plan's own.
    strategy: str
    plan: Plan

    @classmethod
    def of(cls, strategy: str, backend: str, algorithm: str = "native") -> "Candidate":
        ours = strategy if STRATEGIES[strategy].kind == "ours" else Plan.strategy
        return cls(strategy, Plan(strategy=ours, backend=backend, algorithm=algorithm))

    def but(self, **changes: object) -> "Candidate":
        return self._replace(plan=dataclasses.replace(self.plan, **changes))  # type: ignore[arg-type]

    @property
    def is_stock(self) -> bool:
        return STRATEGIES[self.strategy].kind == "torch"


@dataclass(frozen=True)
class Space:
    workload: Workload
    ranks: int
    # Those of `Plan()` and of stock DDP, which are always in the running.
    auto: str
    stock: str
    strategies: list[str]
    backends: list[str]
    # Empty for those that suit the ranks and the model.
    algorithms: list[str]
    buckets: list[int]
    wires: list[str]

    @property
    def defaults(self) -> list[Candidate]:
        return [Candidate.of("ddp", self.stock), Candidate.of(Plan.strategy, self.auto)]

    def permits(self, each: Candidate) -> bool:
        return each.strategy in self.strategies and each.plan.backend in self.backends

    def broadly(self) -> Iterator[Candidate]:
        pairs = sorted(
            product(self.strategies, self.backends),
            key=lambda pair: (not STRATEGIES[pair[0]].overlaps, pair[1] != self.auto),
        )
        for strategy, backend in pairs:
            if STRATEGIES[strategy].kind == "ours" or backend in TORCH_BACKENDS:
                yield Candidate.of(strategy, backend)

    def with_algorithms(self, leader: Candidate, hosts: int) -> Iterator[Candidate]:
        own = ["ring", "halving", "ps"]
        own += ["native/ring", "native/halving"] * (1 < hosts < self.ranks)
        backend = leader.plan.backend
        for strategy, algorithm in product(self.strategies, self.algorithms or own):
            if "algorithm" in STRATEGIES[strategy].options:
                yield Candidate.of(strategy, backend, algorithm)

    def _layout(self, strategy: str, size: int | None) -> object:
        counts = [prod(shape) for _, shape in self.workload.tensors]
        width = DTYPE_BYTES[self.workload.dtype]
        if STRATEGIES[strategy].traffic == "sharded":
            most = SHARD_BYTES if size is None else size
            return split_shards(dict(enumerate(counts)), width, 1, most)
        return assign_buckets([count * width for count in counts], size)

    def with_buckets(self, leader: Candidate) -> Iterator[Candidate]:
        """Sizes that give the same buckets could differ only by luck."""
        seen = [self._layout(leader.strategy, None)]
        for size in self.buckets or _BUCKETS if self.permits(leader) else ():
            if (layout := self._layout(leader.strategy, size)) not in seen:
                seen.append(layout)
                yield leader.but(bucket_bytes=size)

    def with_wires(self, leader: Candidate) -> Iterator[Candidate]:
        return (leader.but(wire_dtype=wire) for wire in self.wires if self.permits(leader))
