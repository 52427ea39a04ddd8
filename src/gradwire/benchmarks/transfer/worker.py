"""Runs the transfer benchmark on a rank: one rank adds the other's vector to its own."""

from functools import partial

import msgspec
import torch
from torch import Tensor

from gradwire.benchmarks.fetch.pair import Pair, Server, arena_of
from gradwire.benchmarks.fetch.tensorflow import Tasks
from gradwire.benchmarks.transfer.tensorflow import TransferGraph
from gradwire.harness.arena import slice_arena
from gradwire.harness.hardware_limit import limit_ending, limit_kernels, reading_kernel
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import Call, Idle, Operation, RankSamples, time_operation
from gradwire.launch.rank import Rank
from gradwire.results.schema import LIMIT, LOCAL
from gradwire.units import format_size


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Tells a rank which vectors to fetch or serve, and in which pieces."""

    backend: str
    in_tensorflow: bool = False
    pair: Pair
    dtype: str
    count: int
    # The elements in each message.
    piece: int
    # Which of the limit's kernels.
    kernel: int = 0
    # A sample adds each of `vectors` vectors `repeats` times.
    vectors: int
    repeats: int
    arena: int
    # Whether the ranks have to share cores.
    crowded: bool


def _pattern(rank: Rank, setup: Setup, own: int, theirs: int) -> Pattern:
    """Returns `own` times the fetcher's values, plus `theirs` times the server's."""
    dtype = getattr(torch, setup.dtype)
    return Pattern.of_ranks([0] * own + [1] * theirs, 1 + setup.repeats, dtype, rank.group.device)


def _vectors(rank: Rank, setup: Setup, use: str = "own") -> list[Tensor]:
    return slice_arena(arena_of(rank, use, setup.dtype, setup.arena), [setup.count] * setup.vectors)


class _Fetcher(Operation):
    """Fetches the server's vectors, or reads local ones, and adds them to its own."""

    def __init__(self, rank: Rank, setup: Setup) -> None:
        pattern = partial(_pattern, rank, setup)
        self._own, self._others = _vectors(rank, setup), []
        self._patterns, self._sum = (pattern(1, 0), pattern(0, 1)), pattern(1, setup.repeats)
        self._calls: list[Call]
        if setup.backend == LOCAL:
            self.path, self._others = "one process", _vectors(rank, setup, "other")
            self._calls = [(a.add_, b) for a, b in zip(self._own, self._others, strict=True)]
        else:
            end, self.path = setup.pair.connect(rank, setup.backend)
            self._calls = [(end.add_to, vector.split(setup.piece)) for vector in self._own]
            if setup.piece < setup.count:
                self.path += f", in pieces of {format_size(setup.piece * self._own[0].itemsize)}"
        self._calls *= setup.repeats

    def prepare(self, sample: int) -> None:
        for pattern, vectors in zip(self._patterns, (self._own, self._others), strict=True):
            pattern.fill(vectors, sample)

    def calls(self) -> list[Call]:
        return self._calls

    def validate(self, sample: int) -> str | None:
        return self._sum.validate(self._own, sample)


class _Limit(Operation):
    """Measures memory's limit: the server reads its vector while the fetcher rewrites its own."""

    def __init__(self, rank: Rank, setup: Setup) -> None:
        own, self.path = rank.group.rank, f"memory, kernel {setup.kernel}"
        self._vectors = _vectors(rank, setup) if own in setup.pair else []
        self._before = self._after = _pattern(rank, setup, 1, 0)
        self._calls: list[Call] = [(reading_kernel(), each) for each in self._vectors]
        if own == setup.pair.fetcher:
            self._calls = [(limit_kernels()[setup.kernel], each) for each in self._vectors]
            self._after = self._before.inverted() if setup.repeats % 2 else self._before
        self._calls = self._calls * setup.repeats + limit_ending(rank, setup.crowded)

    def prepare(self, sample: int) -> None:
        self._before.fill(self._vectors, sample)

    def calls(self) -> list[Call]:
        return self._calls

    def validate(self, sample: int) -> str | None:
        return self._after.validate(self._vectors, sample)


def _operation(rank: Rank, setup: Setup) -> Operation:
    """Returns this rank's part in a case: fetching, serving, or nothing."""
    own, pattern = rank.group.rank, partial(_pattern, rank, setup)
    if setup.backend == LIMIT:
        return _Limit(rank, setup)
    if setup.in_tensorflow and own in setup.pair:
        return TransferGraph(
            Tasks.of(rank, setup.pair),
            local=setup.backend == LOCAL,
            counts=[setup.count] * setup.vectors,
            piece=setup.piece,
            repeats=setup.repeats,
            patterns=(pattern(1, 0), pattern(0, 1), pattern(1, setup.repeats)),
        )
    if own == setup.pair.fetcher:
        return _Fetcher(rank, setup)
    if own != setup.pair.server or setup.backend == LOCAL:
        return Idle()
    end, vectors = setup.pair.connect(rank, setup.backend)[0], _vectors(rank, setup)
    replies = [vector.split(setup.piece) for vector in vectors] * setup.repeats
    return Server(end, pattern(0, 1), vectors, replies)


def sample_transfer(rank: Rank, setup: Setup, first: int, count: int) -> RankSamples:
    return time_operation(rank, rank.cached(setup, lambda: _operation(rank, setup)), first, count)
