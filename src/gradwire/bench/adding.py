"""What the transfer benchmark does on a rank: one adds the other's vector to its own."""

from functools import partial

import msgspec
import torch
from torch import Tensor

from gradwire.bench import tensorflow
from gradwire.bench.arena import carve
from gradwire.bench.limit import limit_ending, limit_kernels
from gradwire.bench.pair import Pair, arena_of
from gradwire.bench.pattern import Pattern
from gradwire.bench.timing import Call, Timed, Trial, time_trial
from gradwire.launch.rank import Rank
from gradwire.results.schema import LIMIT, LOCAL
from gradwire.units import format_size


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    backend: str
    in_tensorflow: bool = False
    pair: Pair
    dtype: str
    count: int
    # The elements in each message.
    piece: int
    # Which of the limit's kernels.
    kernel: int = 0
    # A sample adds each of so many vectors so many times.
    vectors: int
    repeats: int
    arena: int
    crowded: bool


def _pattern(rank: Rank, setup: Setup, own: int, theirs: int) -> Pattern:
    """So many times the fetcher's values, plus so many times the server's."""
    dtype = getattr(torch, setup.dtype)
    return Pattern.of_ranks([0] * own + [1] * theirs, 1 + setup.repeats, dtype, rank.group.device)


class _Transfer(Trial):
    def __init__(self, rank: Rank, setup: Setup) -> None:
        own, pattern = rank.group.rank, partial(_pattern, rank, setup)
        fetching = own == setup.pair.fetcher
        self.path = "one process"
        self._filled: list[tuple[Pattern, list[Tensor]]] = []
        self._calls: list[Call] = []
        self._ending = limit_ending(rank, setup.crowded) if setup.backend == LIMIT else []
        if not fetching and (own != setup.pair.server or setup.backend == LOCAL):
            return
        vectors = self._vectors(rank, setup, "own", pattern(fetching, not fetching))
        self._expected = pattern(1, setup.repeats) if fetching else pattern(0, 1)
        if setup.backend == LIMIT:
            self.path = f"memory, kernel {setup.kernel}"
            if fetching:
                self._calls = [(limit_kernels()[setup.kernel], vector) for vector in vectors]
                self._expected = pattern(1, 0).inverted() if setup.repeats % 2 else pattern(1, 0)
            else:  # the server need only read its bytes, so rewriting them would be no limit
                self._calls = [(torch.amax, vector.view(torch.uint8)) for vector in vectors]
        elif setup.backend == LOCAL:
            others = self._vectors(rank, setup, "other", pattern(0, 1))
            self._calls = [(mine.add_, other) for mine, other in zip(vectors, others, strict=True)]
        else:
            end, self.path = setup.pair.connect(rank, setup.backend)
            move = end.add_to if fetching else end.serve
            self._calls = [(move, vector.split(setup.piece)) for vector in vectors]
            if setup.piece < setup.count:
                self.path += f", in pieces of {format_size(setup.piece * vectors[0].itemsize)}"
        self._calls *= setup.repeats

    def _vectors(self, rank: Rank, setup: Setup, use: str, pattern: Pattern) -> list[Tensor]:
        arena = arena_of(rank, use, setup.dtype, setup.arena)
        self._filled.append((pattern, carve(arena, [setup.count] * setup.vectors)))
        return self._filled[-1][1]

    def prepare(self, sample: int) -> None:
        for pattern, vectors in self._filled:
            pattern.fill(vectors, sample)

    def calls(self) -> list[Call]:
        return self._calls + self._ending

    def fault(self, sample: int) -> str | None:
        return self._expected.fault(self._filled[0][1], sample) if self._filled else None


def _trial(rank: Rank, setup: Setup) -> Trial:
    if not setup.in_tensorflow:
        return _Transfer(rank, setup)
    pattern = partial(_pattern, rank, setup)
    return tensorflow.Transfer(
        tensorflow.Tasks.of(rank, setup.pair),
        local=setup.backend == LOCAL,
        counts=[setup.count] * setup.vectors,
        piece=setup.piece,
        repeats=setup.repeats,
        patterns=(pattern(1, 0), pattern(0, 1), pattern(1, setup.repeats)),
    )


def sample_transfer(rank: Rank, setup: Setup, first: int, count: int) -> Timed:
    return time_trial(rank, rank.keep(setup, lambda: _trial(rank, setup)), first, count)
