"""What `transfer` and `matmul` share: two ranks, of which one fetches from the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from gradwire.comm.fetch import Fetching
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.cases import new_measurement
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation, get_comm
from gradwire.launch.pool import LaunchConfig
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Topology
from gradwire.results.schema import LOCAL, TF_GRPC, Measurement
from gradwire.results.settings import Settings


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
                yield BackendChoice(LOCAL, choice.source, "TensorFlow"), True
            if choice.backend != LOCAL:
                yield choice, choice.backend == TF_GRPC

    def _row(
        self,
        benchmark: str,
        settings: Settings,
        topology: Topology,
        nbytes: int,
        calls: int,
        backend: str,
        library: str = "",
    ) -> Measurement:
        return new_measurement(
            self.launch,
            benchmark,
            backend,
            replace(settings, library=library),
            ranks=1 if backend == LOCAL else 2,
            hosts=1 if backend == LOCAL else min(2, len(topology.hosts)),
            nbytes=nbytes,
            calls=calls,
        )
