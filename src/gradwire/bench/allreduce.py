"""The all-reduce benchmark: its cases, and what each does on a rank."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from gradwire.bench.coordinator import Case
from gradwire.bench.limit import limit_kernels
from gradwire.bench.lineup import Entrant, Lineup, check_memory
from gradwire.bench.pattern import Pattern
from gradwire.bench.timing import Timed, Trial, comm_of, common_barrier, time_trial
from gradwire.bench.workload import Workload
from gradwire.comm.backends import BACKENDS
from gradwire.launch.pool import Launch, Pool
from gradwire.launch.rank import Rank
from gradwire.results.schema import LIMIT, Measurement
from gradwire.system.cores import capacity
from gradwire.units import DTYPE_BYTES

Buffers = Literal["ordinary", "shared"]

# Short operations are timed in batches. A batch depends on the size alone, so that every
# backend finds its tensors in the same level of the cache.
_BATCH_BYTES = 256 * 1024
_MOST_CALLS = 32
_ALIGNMENT = 64


class Setup(msgspec.Struct, frozen=True):
    backend: str
    variant: int
    buffers: Buffers
    dtype: str
    # The elements of each call in a sample.
    counts: tuple[int, ...]
    # All cases of a run cut their tensors from one arena of this many elements.
    arena: int
    # Whether the ranks outnumber the cores.
    crowded: bool


def _starts(counts: tuple[int, ...], dtype: str) -> list[int]:
    """Where each tensor starts in the arena, aligned as torch would, and then where all end."""
    unit = _ALIGNMENT // DTYPE_BYTES[dtype]
    return [0, *accumulate(count + -count % unit for count in counts)]


class _AllReduce(Trial):
    def __init__(self, rank: Rank, setup: Setup) -> None:
        group, dtype = rank.group, getattr(torch, setup.dtype)
        self._inputs = Pattern.of_ranks([group.rank], group.size, dtype, group.device)
        allocate: Callable[[], Tensor] = partial(
            torch.zeros, setup.arena, dtype=dtype, device=group.device
        )
        self._ending: list[tuple[Callable[[Tensor], object], Tensor]] = []
        if setup.backend == LIMIT:
            if setup.crowded:  # or ranks that take turns on a core would each time only their turn
                barrier = common_barrier(rank)
                self._ending = [(lambda _: barrier(), torch.empty(0))]
            self._call = limit_kernels()[setup.variant]
            self._outputs = self._inputs.inverted()
            self.path = f"memory, kernel {setup.variant}"
        else:
            comm = comm_of(rank, setup.backend, setup.variant)
            self._call = comm.all_reduce
            self._outputs = Pattern.of_ranks([*range(group.size)], group.size, dtype, group.device)
            self.path = comm.path(dtype)
            if setup.buffers == "shared":
                allocate = partial(comm.allocate, setup.arena, dtype)
        arena = rank.keep((setup.buffers, setup.dtype, setup.arena), allocate)
        places = zip(_starts(setup.counts, setup.dtype), setup.counts, strict=False)
        self._tensors = [arena[start : start + count] for start, count in places]

    def prepare(self, sample: int) -> None:
        self._inputs.fill(self._tensors, sample)

    def calls(self) -> list[tuple[Callable[[Tensor], object], Tensor]]:
        return [(self._call, tensor) for tensor in self._tensors] + self._ending

    def fault(self, sample: int) -> str | None:
        return self._outputs.fault(self._tensors, sample)


def sample_all_reduce(rank: Rank, setup: Setup, first: int, count: int) -> Timed:
    return time_trial(rank, rank.keep(setup, lambda: _AllReduce(rank, setup)), first, count)


def _on_pool(setup: Setup, pool: Pool, first: int, count: int) -> list[Timed]:
    return pool.call(sample_all_reduce, setup, first, count)


def _rows(launch: Launch, lineup: Lineup) -> list[tuple[Entrant, Buffers]]:
    rows: list[tuple[Entrant, Buffers]] = [(entrant, "ordinary") for entrant in lineup.entrants]
    rows += [(entrant, "shared") for entrant in lineup.entrants if entrant.backend == "gradwire"]
    # One rank moves nothing, and the host's memory is no limit for a GPU.
    if launch.ranks > 1 and launch.device == "cpu":
        rows.append((Entrant(LIMIT, lineup.home), "ordinary"))
    return rows


def plan_cases(
    workload: Workload, launch: Launch, lineup: Lineup
) -> tuple[list[Case], list[Measurement]]:
    """The cases to run, and the measurements of those and of the backends that are skipped."""
    rows = _rows(launch, lineup)
    sizes = {operation: workload.bytes_of(operation) for operation in workload.operations}
    batches = {op: max(1, min(_BATCH_BYTES // size, _MOST_CALLS)) for op, size in sizes.items()}
    arena = max(_starts(op * batch, workload.dtype)[-1] for op, batch in batches.items())
    # An MPI makes a scratch copy of what it sums.
    arenas = {(entrant.source, buffers) for entrant, buffers in rows}
    copies = len(arenas) + any(entrant.backend == "mpi" for entrant in lineup.entrants)
    check_memory(launch, lineup, max(sizes.values()), copies)

    def measurement(backend: str, size: int, settings: dict[str, Any], **rest: Any) -> Measurement:
        common = {**workload.settings, "dtype": workload.dtype, "device": launch.device}
        return Measurement(
            benchmark="allreduce",
            backend=backend,
            ranks=launch.ranks,
            hosts=1,
            bytes=size,
            settings=common | settings,
            **rest,
        )

    crowded = launch.ranks > capacity()
    cases = []
    for (operation, batch), (entrant, buffers) in product(batches.items(), rows):
        name = entrant.backend
        ways = len(limit_kernels() if name == LIMIT else BACKENDS[name].variants)
        setups = [
            Setup(name, variant, buffers, workload.dtype, operation * batch, arena, crowded)
            for variant in range(ways)
        ]
        settings = {"buffers": buffers, **entrant.settings}
        row = measurement(name, sizes[operation], settings, status="ok", calls_per_sample=batch)
        cases.append(Case(row, entrant.source, [partial(_on_pool, setup) for setup in setups]))
    skipped = [
        measurement(backend, size, {"buffers": "ordinary"}, status="skipped", reason=reason)
        for size, (backend, reason) in product(sizes.values(), lineup.skipped.items())
    ]
    return cases, [case.measurement for case in cases] + skipped
