"""Lists the candidates that `tune` may try, the most promising first."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from gradwire.comm.backends.registry import TORCH_BACKENDS
from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.harness.workload import Workload
from gradwire.training.buckets import assign_buckets
from gradwire.training.plan import Plan
from gradwire.training.shards import SHARD_BYTES, split_shards
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.units import DTYPE_BYTES

_BUCKETS = [mebibytes * 2**20 for mebibytes in (4, 64, 1, 16, 256)]


class Candidate(NamedTuple):
    """Holds a strategy and its plan."""

    # `ddp`, or the plan's own.
    strategy: str
    plan: Plan

    @classmethod
    def of(cls, strategy: str, backend: str, algorithm: str = "native") -> "Candidate":
        ours = strategy if STRATEGIES[strategy].kind == "ours" else Plan.strategy
        return cls(strategy, Plan(strategy=ours, backend=backend, algorithm=algorithm))

    def changed(self, **changes: object) -> "Candidate":
        """Returns the candidate with some of its plan's fields replaced."""
        return self._replace(plan=dataclasses.replace(self.plan, **changes))  # type: ignore[arg-type]

    def with_wire(self, wire: str | None) -> "Candidate":
        """Returns the candidate with a wire type. A quantised one brings its own algorithm."""
        algorithm = Plan.algorithm if wire in QUANTIZED_BITS else self.plan.algorithm
        return self.changed(wire_dtype=wire, algorithm=algorithm)

    @property
    def is_ddp(self) -> bool:
        return STRATEGIES[self.strategy].kind == "torch"


@dataclass(frozen=True)
class SearchSpace:
    """Holds the strategies, backends and settings that the user allows `tune` to try."""

    workload: Workload
    ranks: int
    # The backends of `Plan()` and of plain DDP, which are always tried.
    auto_backend: str
    torch_backend: str
    strategies: list[str]
    backends: list[str]
    # Empty for those that suit the ranks and the model.
    algorithms: list[str]
    buckets: list[int]
    wires: list[str]

    @property
    def defaults(self) -> list[Candidate]:
        """Returns plain DDP and the default plan, which every gain is measured against."""
        return [
            Candidate.of("ddp", self.torch_backend),
            Candidate.of(Plan.strategy, self.auto_backend),
        ]

    def permits(self, each: Candidate) -> bool:
        return each.strategy in self.strategies and each.plan.backend in self.backends

    def strategies_and_backends(self) -> Iterator[Candidate]:
        """Yields each strategy on each backend that it can use, with default settings."""
        pairs = sorted(
            product(self.strategies, self.backends),
            key=lambda pair: (not STRATEGIES[pair[0]].overlaps, pair[1] != self.auto_backend),
        )
        for strategy, backend in pairs:
            if STRATEGIES[strategy].kind == "ours" or backend in TORCH_BACKENDS:
                yield Candidate.of(strategy, backend)

    def with_algorithms(self, leader: Candidate, hosts: int) -> Iterator[Candidate]:
        """Yields each all-reduce algorithm on the leader's backend."""
        own = ["ring", "halving", "ps"]
        own += ["native/ring", "native/halving"] * (1 < hosts < self.ranks)
        backend = leader.plan.backend
        for strategy, algorithm in product(self.strategies, self.algorithms or own):
            if "algorithm" in STRATEGIES[strategy].options:
                yield Candidate.of(strategy, backend, algorithm)

    def _layout(self, strategy: str, size: int | None) -> object:
        """Returns how a strategy would group the model's tensors at this bucket size."""
        counts = [prod(shape) for _, shape in self.workload.tensors]
        width = DTYPE_BYTES[self.workload.dtype]
        if STRATEGIES[strategy].traffic == "sharded":
            most = SHARD_BYTES if size is None else size
            return split_shards(dict(enumerate(counts)), width, 1, most)
        return assign_buckets([count * width for count in counts], size)

    def with_buckets(self, leader: Candidate) -> Iterator[Candidate]:
        """Yields the leader with each bucket size that groups the tensors differently."""
        seen = [self._layout(leader.strategy, None)]
        for size in self.buckets or _BUCKETS if self.permits(leader) else ():
            if (layout := self._layout(leader.strategy, size)) not in seen:
                seen.append(layout)
                yield leader.changed(bucket_bytes=size)

    def with_wires(self, leader: Candidate) -> Iterator[Candidate]:
        """Yields the leader with each wire type.

        A leader that also sends weights gains less from one, so plain all-reduce gets a try too.
        """
        bases = [leader]
        if STRATEGIES[leader.strategy].traffic != "allreduce":
            bases.append(Candidate.of(Plan.strategy, leader.plan.backend))
        for base, wire in product(filter(self.permits, bases), self.wires):
            yield base.with_wire(wire)
