"""The all-reduce benchmark: which cases a run has."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from msgspec.structs import replace

from gradwire.benchmarks.allreduce.worker import (
    Buffers,
    Setup,
    rounding_error,
    sample_all_reduce,
    trace_calls,
)
from gradwire.comm.algorithms.spec import Spec
from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UsageError
from gradwire.harness.arena import arena_for, batch_for
from gradwire.harness.backends import BackendChoice, BackendSelection
from gradwire.harness.cases import Case, new_measurement, on_pool
from gradwire.harness.hardware_limit import limit_kernels, link_limit
from gradwire.harness.memory import check_memory
from gradwire.harness.workload import Workload
from gradwire.launch.pool import LaunchConfig, Pool
from gradwire.launch.topology import Topology
from gradwire.results.schema import LIMIT, Measurement
from gradwire.results.settings import Settings
from gradwire.tracing.chrome_trace import TracedCase
from gradwire.units import DTYPE_BYTES

Counts = tuple[int, ...]


@dataclass
class AllReduce:
    # Several are one model in different buckets.
    workloads: list[Workload]
    launch: LaunchConfig
    selection: BackendSelection
    specs: list[Spec]
    # None is the tensors' own type.
    wires: list[str | None]
    # Operations in one step, if the user asked for steps.
    per_step: int | None = None
    # Filled with one traced step of each case, unless None.
    traced_cases: list[TracedCase] | None = None

    def __post_init__(self) -> None:
        self.workload = self.workloads[0]
        self.operations = [operation for each in self.workloads for operation in each.operations]
        dtype = self.workload.dtype
        self.wires = list(dict.fromkeys(None if wire == dtype else wire for wire in self.wires))
        for wire in filter(None, self.wires):
            if wire not in ("float16", "bfloat16") or dtype not in ("float32", "float64"):
                raise UsageError(
                    f"--wire-dtype {wire} cannot carry {dtype}; it is for float32 or float64 "
                    "tensors sent as float16 or bfloat16"
                )
        largest = max(map(max, self.operations)) * DTYPE_BYTES[dtype]
        self.selection = self.selection.carrying(self.launch, largest * self.launch.ranks)
        self._check_memory(None)

    def _batch(self, operation: Counts) -> int:
        return self.per_step or batch_for(self.workload.bytes_of(operation))

    def _check_memory(self, topology: Topology | None) -> None:
        backends = [choice.backend for choice in self.selection.choices]
        # An arena in each pool, the engine's own buffers, and the copy that an MPI makes.
        copies = len(self.selection.sources) + ("gradwire" in backends) + ("mpi" in backends)
        size = max(map(self.workload.bytes_of, self.operations))
        needed = size * copies * (self.per_step or 1)
        # Each backend keeps room for what arrives, which for one server is everyone's tensor.
        largest = max(map(max, self.operations)) * DTYPE_BYTES[self.workload.dtype]
        arrivals = max(spec.most_arrivals(self.launch.ranks) for spec in self.specs)
        scratch = largest * (arrivals + any(self.wires) / 2) * 2 * len(backends)
        check_memory(
            self.launch, topology, len(self.selection.sources), size, needed + int(scratch)
        )

    def _measurement(
        self, settings: Settings, operation: Counts, topology: Topology, backend: str
    ) -> Measurement:
        return new_measurement(
            self.launch,
            "allreduce",
            backend,
            settings,
            ranks=self.launch.ranks,
            hosts=len(topology.hosts),
            nbytes=self.workload.bytes_of(operation),
            calls=self._batch(operation),
        )

    def _rows(self, wire: str | None) -> Iterator[tuple[BackendChoice, Spec, Buffers]]:
        for choice, spec in product(self.selection.choices, self.specs):
            yield choice, spec, "ordinary"
            if (choice.backend, str(spec), wire) == ("gradwire", "native", None):
                yield choice, spec, "shared"

    def plan(self, topology: Topology) -> list[Case]:
        self.selection = self.selection.on(topology)
        self._check_memory(topology)
        dtype, operations = self.workload.dtype, self.operations
        arena = max(arena_for(op * self._batch(op), DTYPE_BYTES[dtype]) for op in operations)
        cases = []
        every = [(each, operation) for each in self.workloads for operation in each.operations]
        for (workload, operation), wire in product(every, self.wires):
            settings = replace(
                workload.settings,
                dtype=dtype,
                buffers="ordinary",
                wire_dtype=wire,
                iters_per_step=self.per_step or 0,
            )
            measurement = partial(self._measurement, settings, operation, topology)
            common = Setup(
                backend=LIMIT,
                buffers="ordinary",
                dtype=dtype,
                spec="native",
                wire=wire,
                counts=operation,
                batch=self._batch(operation),
                arena=arena,
                crowded=topology.crowded,
            )
            # What each host has to send, and to receive.
            least = sum(operation) * DTYPE_BYTES[wire or dtype] * bus_factor(len(topology.hosts))
            for choice, spec, buffers in self._rows(wire):
                name = choice.backend
                own = replace(
                    settings, buffers=buffers, algorithm=str(spec), library=choice.library
                )
                row = self._measurement(own, operation, topology, name)
                setup = replace(common, backend=name, buffers=buffers, spec=str(spec))
                setups = [replace(setup, variant=v) for v in range(len(BACKENDS[name].variants))]
                case = Case(row, choice.source, [on_pool(sample_all_reduce, s) for s in setups])
                case.must_cross = round(least * len(topology.hosts))
                case.finish = partial(self._finish, case, setups)
                cases.append(case)
            if workload is self.workload:  # the others have the same bytes
                cases += self._limit(measurement(LIMIT), common, topology, round(least))
            cases += self.selection.skipped_cases(measurement)
        return cases

    def _limit(self, row: Measurement, setup: Setup, topology: Topology, least: int) -> list[Case]:
        if len(topology.hosts) > 1:
            return link_limit(row, self.selection.home, self.launch, topology, least)
        # One rank moves nothing, and the host's memory is no limit for a GPU.
        if self.launch.ranks == 1 or self.launch.device != "cpu":
            return []
        setups = [replace(setup, variant=v) for v in range(len(limit_kernels()))]
        return [Case(row, self.selection.home, [on_pool(sample_all_reduce, s) for s in setups])]

    def _finish(self, case: Case, setups: list[Setup], pool: Pool) -> None:
        setup = setups[case.chosen]
        if any(self.wires):
            case.measurement.relative_error = max(pool.call(rounding_error, setup))
        if self.traced_cases is not None:
            traces = pool.call(trace_calls, setup, self.per_step or 1)
            self.traced_cases.append(TracedCase(case.measurement, traces))
