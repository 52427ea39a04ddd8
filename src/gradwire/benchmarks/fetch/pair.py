"""What `transfer` and `matmul` share: two ranks, of which one fetches from the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.fetch import Fetching
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation, get_comm
from gradwire.launch.pool import LaunchConfig
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Topology
from gradwire.results.schema import LOCAL, TF_GRPC, Measurement

OFFERED = (LOCAL, *BACKENDS, TF_GRPC)


class Pair(NamedTuple):
    server: int
    fetcher: int

    @classmethod
    def of(cls, topology: Topology) -> "Pair":
        """On two hosts if there are two. Any other ranks only keep in step."""
        return cls(0, topology.hosts[1][0].rank if len(topology.hosts) > 1 else 1)

    def connect(self, rank: Rank, backend: str) -> tuple[Fetching, str]:
        """This rank's end, and the way that the bytes take."""
        comm = get_comm(rank, backend, among=self)
        return Fetching(comm, 1 - comm.rank), comm.path(torch.uint8)


class Idle(Operation):
    path = ""

    def calls(self) -> list[Call]:
        return []


class Server(Operation):
    """It changes its tensors for every sample, and is waiting before the first fetch begins."""

    def __init__(
        self,
        end: Fetching,
        pattern: Pattern,
        tensors: list[Tensor],
        replies: Sequence[Sequence[Tensor]],
    ) -> None:
        self._end, self._pattern, self._tensors, self._replies = end, pattern, tensors, replies
        self.path = ""

    def prepare(self, sample: int) -> None:
        self._pattern.fill(self._tensors, sample)
        self._serve = self._end.stand_by(self._replies)

    def calls(self) -> list[Call]:
        return [(lambda _: self._serve(), None)]


def arena_of(rank: Rank, use: str, dtype: str, count: int) -> Tensor:
    device = rank.group.device
    return rank.cached(
        (use, dtype, count), lambda: torch.zeros(count, dtype=getattr(torch, dtype), device=device)
    )


@dataclass
class PairBench:
    launch: LaunchConfig
    selection: BackendSelection

    def __post_init__(self) -> None:
        if self.launch.ranks < 2:
            raise UsageError("one rank has nobody to fetch from; use 2 ranks or more")

    def _contenders(self) -> Iterator[tuple[BackendChoice, bool]]:
        """Each row's choice, and whether it runs in TensorFlow.

        Every figure is judged by the same work with no transport, so that always runs.
        """
        yield BackendChoice(LOCAL, self.selection.home), False
        for choice in self.selection.choices:
            if choice.backend == TF_GRPC:
                yield BackendChoice(LOCAL, choice.source, {"library": "TensorFlow"}), True
            if choice.backend != LOCAL:
                yield choice, choice.backend == TF_GRPC

    def _row(
        self,
        benchmark: str,
        backend: str,
        topology: Topology,
        nbytes: int,
        calls: int,
        **settings: Any,
    ) -> Measurement:
        chosen = {"device": self.launch.device, **self.launch.emulation(), **settings}
        return Measurement(
            benchmark=benchmark,
            backend=backend,
            ranks=1 if backend == LOCAL else 2,
            hosts=1 if backend == LOCAL else min(2, len(topology.hosts)),
            bytes=nbytes,
            settings={key: value for key, value in chosen.items() if value is not None},
            status="ok",
            calls_per_sample=calls,
        )
