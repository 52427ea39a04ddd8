"""Defines the two ranks of a fetch, the server's side, and the base class of its benchmarks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from gradwire.comm.fetch import Fetching
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendChoice
from gradwire.harness.benchmark import Benchmark
from gradwire.harness.cases import PoolFactory
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Operation, get_comm
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Topology
from gradwire.results.schema import LOCAL, TF_GRPC, Measurement
from gradwire.results.settings import Settings


class Pair(NamedTuple):
    """Holds the rank that serves tensors, and the rank that fetches them."""

    server: int
    fetcher: int

    @classmethod
    def of(cls, topology: Topology) -> "Pair":
        """Returns two ranks, on two hosts if there are two. Any others only join the barriers."""
        return cls(0, topology.hosts[1][0].rank if len(topology.hosts) > 1 else 1)

    def connect(self, rank: Rank, backend: str) -> tuple[Fetching, str]:
        """Returns this rank's end of the connection, and a description of its transport."""
        comm = get_comm(rank, backend, among=self)
        return Fetching(comm, 1 - comm.rank), comm.path(torch.uint8)


class Server(Operation):
    """Serves tensors that change for every sample. It is waiting before the first fetch begins."""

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
        self._serve = self._end.prepare_replies(self._replies)

    def calls(self) -> list[Call]:
        return [(lambda _: self._serve(), None)]


def arena_of(rank: Rank, use: str, dtype: str, count: int) -> Tensor:
    """Returns the buffer that all cases of this rank share for one purpose."""
    device = rank.group.device
    return rank.cached(
        (use, dtype, count), lambda: torch.zeros(count, dtype=getattr(torch, dtype), device=device)
    )


@dataclass
class FetchBenchmark(Benchmark):
    """Lists the cases of a benchmark in which one rank fetches tensors from another."""

    def __post_init__(self) -> None:
        if self.launch.ranks < 2:
            raise UsageError("one rank has no other to fetch from; use 2 ranks or more")

    def _rows(
        self, settings: Settings, topology: Topology, nbytes: int, calls: int
    ) -> Iterator[tuple[Measurement, PoolFactory, bool]]:
        """Yields a row for each backend, with its pool and whether it runs in TensorFlow.

        Every figure is compared with the same work without a transport, so `local` always runs.
        """
        choices = [(BackendChoice(LOCAL, self.selection.main_pool), False)]
        for choice in self.selection.choices:
            if choice.backend == TF_GRPC:
                choices.append((BackendChoice(LOCAL, choice.factory, "TensorFlow"), True))
            if choice.backend != LOCAL:
                choices.append((choice, choice.backend == TF_GRPC))
        for choice, in_tensorflow in choices:
            place = (1, 1) if choice.backend == LOCAL else (2, min(2, len(topology.hosts)))
            own = replace(settings, library=choice.library)
            yield (
                self.new_row(choice.backend, own, *place, nbytes, calls),
                choice.factory,
                in_tensorflow,
            )
