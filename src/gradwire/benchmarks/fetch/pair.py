"""What `transfer` and `matmul` share: two ranks, of which one fetches from the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.fetch import Fetching
from gradwire.errors import UsageError
from gradwire.harness.backends import Entrant, Lineup
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Trial, comm_of
from gradwire.launch.pool import Launch
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Layout
from gradwire.results.schema import LOCAL, TF_GRPC, Measurement

OFFERED = (LOCAL, *BACKENDS, TF_GRPC)


class Pair(NamedTuple):
    server: int
    fetcher: int

    @classmethod
    def of(cls, layout: Layout) -> "Pair":
        """On two hosts if there are two. Any other ranks only keep in step."""
        return cls(0, layout.hosts[1][0].rank if len(layout.hosts) > 1 else 1)

    def connect(self, rank: Rank, backend: str) -> tuple[Fetching, str]:
        """This rank's end, and the way that the bytes take."""
        comm = comm_of(rank, backend, among=self)
        return Fetching(comm, 1 - comm.rank), comm.path(torch.uint8)


class Idle(Trial):
    path = ""

    def calls(self) -> list[Call]:
        return []


class Server(Trial):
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
    return rank.keep(
        (use, dtype, count), lambda: torch.zeros(count, dtype=getattr(torch, dtype), device=device)
    )


@dataclass
class PairBench:
    launch: Launch
    lineup: Lineup

    def __post_init__(self) -> None:
        if self.launch.ranks < 2:
            raise UsageError("one rank has nobody to fetch from; use 2 ranks or more")

    def _contenders(self) -> Iterator[tuple[Entrant, bool]]:
        """Each row's entrant, and whether it runs in TensorFlow.

        Every figure is judged by the same work with no transport, so that always runs.
        """
        yield Entrant(LOCAL, self.lineup.home), False
        for entrant in self.lineup.entrants:
            if entrant.backend == TF_GRPC:
                yield Entrant(LOCAL, entrant.source, {"library": "TensorFlow"}), True
            if entrant.backend != LOCAL:
                yield entrant, entrant.backend == TF_GRPC

    def _row(
        self, benchmark: str, backend: str, layout: Layout, nbytes: int, calls: int, **settings: Any
    ) -> Measurement:
        chosen = {"device": self.launch.device, **self.launch.emulation(), **settings}
        return Measurement(
            benchmark=benchmark,
            backend=backend,
            ranks=1 if backend == LOCAL else 2,
            hosts=1 if backend == LOCAL else min(2, len(layout.hosts)),
            bytes=nbytes,
            settings={key: value for key, value in chosen.items() if value is not None},
            status="ok",
            calls_per_sample=calls,
        )
