"""Lists the cases of the transfer benchmark."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace

from gradwire.benchmarks.fetch.pair import FetchBenchmark, Pair
from gradwire.benchmarks.transfer import tensorflow
from gradwire.benchmarks.transfer.worker import Setup, sample_transfer
from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UsageError
from gradwire.harness.arena import arena_for, batch_for
from gradwire.harness.cases import Case, on_pool
from gradwire.harness.hardware_limit import limit_kernels, link_limit
from gradwire.harness.memory import check_memory
from gradwire.harness.pattern import exact_up_to
from gradwire.launch.topology import Topology
from gradwire.results.schema import LIMIT, LOCAL, TF_GRPC, Measurement
from gradwire.results.settings import Settings
from gradwire.units import DTYPE_BYTES

# A longer message gains nothing by being whole, and would need room for all of it.
_LARGEST_WHOLE = 128 * 2**20


@dataclass
class Transfer(FetchBenchmark):
    """Times how fast one rank fetches another's vector of each length, and adds it to its own."""

    name = "transfer"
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
        self.selection = self.selection.fitting_ray_store(self.launch, 2 * largest)
        self.check_memory(None)

    def check_memory(self, topology: Topology | None) -> None:
        size, pools = max(self.counts) * self._width, len(self.factories)
        # Over both ranks: two vectors in each pool, the local one, and TensorFlow's copies.
        graphs = any(choice.backend == TF_GRPC for choice in self.selection.choices)
        total = size * (2 * pools + 1 + 2 * graphs)
        total += min(size, _LARGEST_WHOLE) * len(self.selection.choices)
        sharing = self.launch.ranks if self.launch.launcher == "local" else 2
        check_memory(self.launch, topology, pools, size, total // sharing)

    def _vectors(self, count: int) -> int:
        """Returns how many vectors a sample uses: one for each call, as far as memory allows."""
        most = batch_for(count * self._width)
        return max(n for n in range(1, most + 1) if (self.per_step or most) % n == 0)

    def _pieces(self, backend: str, count: int, topology: Topology) -> list[int]:
        """Returns the lengths of message to try, in elements."""
        table = {name: each.pieces for name, each in BACKENDS.items()}
        if len(topology.hosts) > 1:  # over TCP it is tried with the same pieces as Gloo
            table["gradwire"] = table["gloo"]
        sizes = (table | {LOCAL: (), TF_GRPC: tensorflow.PIECES})[backend]
        shorter = [size // self._width for size in sizes if size < count * self._width]
        return shorter if shorter and count * self._width > _LARGEST_WHOLE else [count, *shorter]

    def cases(self, topology: Topology) -> list[Case]:
        arena = max(arena_for([n] * self._vectors(n), self._width) for n in self.counts)
        cases = []
        for count in self.counts:
            vectors, nbytes = self._vectors(count), count * self._width
            calls = self.per_step or vectors
            settings = Settings(dtype=self.dtype, iters_per_step=self.per_step or 0)
            common = Setup(
                backend=LIMIT,
                pair=Pair.of(topology),
                dtype=self.dtype,
                count=count,
                piece=count,
                vectors=vectors,
                repeats=calls // vectors,
                arena=arena,
                crowded=topology.crowded,
            )
            for row, factory, in_tensorflow in self._rows(settings, topology, nbytes, calls):
                setup = replace(common, backend=row.backend, in_tensorflow=in_tensorflow)
                pieces = self._pieces(row.backend, count, topology)
                samplers = [on_pool(sample_transfer, replace(setup, piece=n)) for n in pieces]
                cases.append(Case(row, factory, samplers, 0 if row.backend == LOCAL else nbytes))
            size = 2, min(2, len(topology.hosts)), nbytes, calls
            cases += self._limit(self.new_row(LIMIT, settings, *size), common, topology)
            cases += self.skipped_cases(settings, *size)
        return cases

    def _limit(self, row: Measurement, setup: Setup, topology: Topology) -> list[Case]:
        """Returns the case that measures the link's or the memory's limit, if there is one."""
        if row.hosts > 1:
            return link_limit(row, self.selection.main_pool, self.launch, topology, row.bytes)
        if self.launch.device != "cpu":
            return []
        setups = [replace(setup, kernel=kernel) for kernel in range(len(limit_kernels()))]
        return [Case(row, self.selection.main_pool, [on_pool(sample_transfer, s) for s in setups])]
