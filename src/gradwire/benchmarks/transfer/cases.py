"""The transfer benchmark: which cases a run has."""

from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace

from gradwire.benchmarks.fetch import tensorflow
from gradwire.benchmarks.fetch.pair import Pair, PairBench
from gradwire.benchmarks.transfer.worker import Setup, sample_transfer
from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UsageError
from gradwire.harness.arena import arena_for, batch_for
from gradwire.harness.cases import Case, on_pool
from gradwire.harness.hardware_limit import limit_kernels, link_limit
from gradwire.harness.memory import check_memory
from gradwire.harness.pattern import exact_up_to
from gradwire.launch.topology import Layout
from gradwire.results.schema import LIMIT, LOCAL, TF_GRPC, Measurement
from gradwire.units import DTYPE_BYTES

# A longer message gains nothing by being whole, and would need room for all of it.
_LARGEST_WHOLE = 128 * 2**20


@dataclass
class Transfer(PairBench):
    dtype: str
    counts: list[int]
    # Additions in one sample, if the user chose.
    per_step: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        # With fewer than 8 values to choose from, the test data would prove little.
        most = exact_up_to(getattr(torch, self.dtype)) // 8 - 1
        if (self.per_step or 1) > most:
            raise UsageError(
                f"{self.per_step} additions cannot be checked in {self.dtype}; "
                f"use at most {most}, or a wider --dtype"
            )
        self._width = DTYPE_BYTES[self.dtype]
        largest = min(max(self.counts) * self._width, _LARGEST_WHOLE)
        self.lineup = self.lineup.carrying(self.launch, 2 * largest)
        self._check_memory(None)

    def _check_memory(self, layout: Layout | None) -> None:
        size, pools = max(self.counts) * self._width, len(self.lineup.sources)
        # Over both ranks: two vectors in each pool, the local one, and TensorFlow's copies.
        graphs = any(entrant.backend == TF_GRPC for entrant in self.lineup.entrants)
        total = size * (2 * pools + 1 + 2 * graphs)
        total += min(size, _LARGEST_WHOLE) * len(self.lineup.entrants)
        sharing = self.launch.ranks if self.launch.launcher == "local" else 2
        check_memory(self.launch, layout, pools, size, total // sharing)

    def _vectors(self, count: int) -> int:
        """Each call has its own, as far as the user's number of calls allows."""
        most = batch_for(count * self._width)
        return max(n for n in range(1, most + 1) if (self.per_step or most) % n == 0)

    def _pieces(self, backend: str, count: int, layout: Layout) -> list[int]:
        """The lengths of message to try."""
        table = {name: each.pieces for name, each in BACKENDS.items()}
        if len(layout.hosts) > 1:
            table["gradwire"] = table["gloo"]  # which is what it uses there
        sizes = (table | {LOCAL: (), TF_GRPC: tensorflow.PIECES})[backend]
        shorter = [size // self._width for size in sizes if size < count * self._width]
        return shorter if shorter and count * self._width > _LARGEST_WHOLE else [count, *shorter]

    def plan(self, layout: Layout) -> list[Case]:
        self.lineup = self.lineup.on(layout)
        self._check_memory(layout)
        arena = max(arena_for([n] * self._vectors(n), self._width) for n in self.counts)
        cases = []
        for count in self.counts:
            vectors, nbytes = self._vectors(count), count * self._width
            calls = self.per_step or vectors
            row = partial(
                self._row,
                "transfer",
                layout=layout,
                nbytes=nbytes,
                calls=calls,
                dtype=self.dtype,
                iters_per_step=self.per_step,
            )
            common = Setup(
                backend=LIMIT,
                pair=Pair.of(layout),
                dtype=self.dtype,
                count=count,
                piece=count,
                vectors=vectors,
                repeats=calls // vectors,
                arena=arena,
                crowded=layout.crowded,
            )
            for entrant, in_tensorflow in self._contenders():
                name = entrant.backend
                setup = replace(common, backend=name, in_tensorflow=in_tensorflow)
                setups = [
                    replace(setup, piece=piece) for piece in self._pieces(name, count, layout)
                ]
                samplers = [on_pool(sample_transfer, each) for each in setups]
                cases.append(Case(row(name, **entrant.settings), entrant.source, samplers))
                cases[-1].must_cross = 0 if name == LOCAL else nbytes
            cases += self._limit(row(LIMIT), common, layout)
            cases += self.lineup.skipped_cases(row)
        return cases

    def _limit(self, row: Measurement, setup: Setup, layout: Layout) -> list[Case]:
        if row.hosts > 1:
            return link_limit(row, self.lineup.home, self.launch, layout, row.bytes)
        if self.launch.device != "cpu":
            return []
        setups = [replace(setup, kernel=kernel) for kernel in range(len(limit_kernels()))]
        return [Case(row, self.lineup.home, [on_pool(sample_transfer, s) for s in setups])]
