"""Lists the cases of the all-reduce benchmark."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from msgspec.structs import replace

from gradwire.benchmarks.allreduce.other_ops import sample_other_op
from gradwire.benchmarks.allreduce.worker import (
    Setup,
    rounding_error,
    sample_all_reduce,
    trace_calls,
)
from gradwire.comm.algorithms.spec import AlgorithmSpec
from gradwire.comm.algorithms.traffic import SHARDED_COLLECTIVES, bus_factor, least_crossing
from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.wire import QUANTIZED_BITS, wire_bytes
from gradwire.errors import UsageError
from gradwire.harness.arena import arena_for, batch_for
from gradwire.harness.backends import BackendChoice
from gradwire.harness.benchmark import Benchmark
from gradwire.harness.cases import Case, on_pool
from gradwire.harness.hardware_limit import limit_kernels, link_limit
from gradwire.harness.memory import check_memory
from gradwire.harness.workload import Workload
from gradwire.launch.pool import Pool
from gradwire.launch.topology import Topology
from gradwire.results.schema import LIMIT, Measurement
from gradwire.results.settings import Settings
from gradwire.tracing.chrome_trace import TracedCase
from gradwire.units import DTYPE_BYTES

Counts = tuple[int, ...]


@dataclass
class AllReduce(Benchmark):
    """Times the all-reduce of each workload with every backend, algorithm and wire type.

    It also times the other collectives, with every backend.
    """

    name = "allreduce"
    # There are several if one model is tried in different buckets.
    workloads: list[Workload]
    specs: list[AlgorithmSpec]
    # None is the tensors' own type.
    wires: list[str | None]
    # Operations in one step, if the user asked for steps.
    per_step: int | None = None
    # Filled with one traced step of each case, unless None.
    traced_cases: list[TracedCase] | None = None
    # The collectives. Only all-reduce has models, algorithms and wire types.
    ops: Sequence[str] = ("allreduce",)

    def __post_init__(self) -> None:
        self.workload = self.workloads[0]
        self.operations = [operation for each in self.workloads for operation in each.operations]
        dtype = self.workload.dtype
        self.wires = list(dict.fromkeys(None if wire == dtype else wire for wire in self.wires))
        for wire in filter(None, self.wires):
            if dtype not in ("float32", "float64"):
                raise UsageError(
                    f"--wire-dtype {wire} cannot carry {dtype}; it is for float32 or float64 "
                    "tensors, so change --dtype"
                )
            if wire in QUANTIZED_BITS and "native" not in map(str, self.specs):
                raise UsageError(
                    f"--wire-dtype {wire} has its own algorithm; add native to --algorithm"
                )
        for op in self.ops:
            if op in SHARDED_COLLECTIVES and min(self.operations)[0] < self.launch.ranks:
                raise UsageError(
                    f"--op {op} needs an element for each rank; use --sizes of at least "
                    f"{self.launch.ranks * DTYPE_BYTES[dtype]} bytes"
                )
        largest = max(map(max, self.operations)) * DTYPE_BYTES[dtype]
        self.selection = self.selection.fitting_ray_store(self.launch, largest * self.launch.ranks)
        self.check_memory(None)

    def _batch(self, operation: Counts) -> int:
        """Returns how many all-reduces of these tensors are timed together as one sample."""
        return self.per_step or batch_for(self.workload.bytes_of(operation))

    def check_memory(self, topology: Topology | None) -> None:
        backends = [choice.backend for choice in self.selection.choices]
        # An arena in each pool, the engine's own buffers, and the copy that an MPI makes.
        copies = len(self.factories) + ("gradwire" in backends) + ("mpi" in backends)
        if {*self.ops} != {"allreduce"}:  # an arena for the outputs too, and Gloo's own copy
            copies += len(self.factories) + 1
        size = max(map(self.workload.bytes_of, self.operations))
        needed = size * copies * (self.per_step or 1)
        # Each backend keeps room for what arrives, which for one server is everyone's tensor.
        largest = max(map(max, self.operations)) * DTYPE_BYTES[self.workload.dtype]
        arrivals = max(spec.most_arrivals(self.launch.ranks) for spec in self.specs)
        scratch = largest * (arrivals + any(self.wires) / 2) * 2 * len(backends)
        # Each quantised case keeps its own rounding errors.
        errors = sum(map(self.workload.bytes_of, self.operations)) * len(backends)
        scratch += errors * len(QUANTIZED_BITS.keys() & {*self.wires})
        check_memory(self.launch, topology, len(self.factories), size, needed + int(scratch))

    def _rows(self, wire: str | None) -> Iterator[tuple[BackendChoice, AlgorithmSpec, str]]:
        """Yields each backend, algorithm and kind of buffer to time with this wire type."""
        for choice, spec in product(self.selection.choices, self.specs):
            if wire in QUANTIZED_BITS and str(spec) != "native":
                continue
            yield choice, spec, "ordinary"
            if (choice.backend, str(spec), wire) == ("gradwire", "native", None):
                yield choice, spec, "shared"

    def _setup(self, operation: Counts, wire: str | None, topology: Topology) -> Setup:
        """Returns the limit's set-up for one size and wire type, which the other cases adapt."""
        width = DTYPE_BYTES[self.workload.dtype]
        return Setup(
            backend=LIMIT,
            buffers="ordinary",
            dtype=self.workload.dtype,
            spec="native",
            wire=wire,
            counts=operation,
            batch=self._batch(operation),
            arena=max(arena_for(each * self._batch(each), width) for each in self.operations),
            crowded=topology.crowded,
        )

    def cases(self, topology: Topology) -> list[Case]:
        cases = []
        for op in self.ops:
            if op == "allreduce":
                cases += self._all_reduce_cases(topology)
                continue
            # As in nccl-tests, a size is rounded down until the ranks' parts are equal.
            unit = self.launch.ranks if op in SHARDED_COLLECTIVES else 1
            by_rounded_count = {each[0] // unit * unit: each for each in self.operations}
            for rounded, whole in by_rounded_count.items():
                common = replace(self._setup(whole, None, topology), counts=(rounded,))
                cases += self._other_cases(op, common, topology)
        return cases

    def _other_cases(self, op: str, common: Setup, topology: Topology) -> list[Case]:
        """Returns the cases of one size of `op`. Only a link gives it a hardware limit."""
        settings = Settings(
            dtype=common.dtype, buffers="ordinary", iters_per_step=self.per_step or 0
        )
        hosts = [[facts.rank for facts in host] for host in topology.hosts]
        nbytes = self.workload.bytes_of(common.counts)
        size = self.launch.ranks, len(hosts), nbytes, common.batch
        least = round(nbytes * least_crossing(op, hosts))
        cases = []
        for choice in self.selection.choices:
            name = choice.backend
            row = self.new_row(name, replace(settings, library=choice.library), *size)
            variants = range(len(BACKENDS[name].variants))
            setups = [replace(common, backend=name, variant=variant) for variant in variants]
            samplers = [on_pool(sample_other_op, setup, op) for setup in setups]
            cases.append(Case(row, choice.factory, samplers, must_cross=least))
        if len(hosts) > 1:
            cases += self._limit(self.new_row(LIMIT, settings, *size), common, topology, least)
        cases += self.skipped_cases(settings, *size)
        for case in cases:
            case.measurement.benchmark = op
        return cases

    def _all_reduce_cases(self, topology: Topology) -> list[Case]:
        ranks, hosts, dtype = self.launch.ranks, len(topology.hosts), self.workload.dtype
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
            size = ranks, hosts, workload.bytes_of(operation), self._batch(operation)
            common = self._setup(operation, wire, topology)
            # What each host has to send, and to receive.
            least = sum(operation) * wire_bytes(wire, DTYPE_BYTES[dtype]) * bus_factor(hosts)
            for choice, spec, buffers in self._rows(wire):
                name, library = choice.backend, choice.library
                own = replace(settings, buffers=buffers, algorithm=str(spec), library=library)
                row = self.new_row(name, own, *size)
                setup = replace(common, backend=name, buffers=buffers, spec=str(spec))
                setups = [replace(setup, variant=v) for v in range(len(BACKENDS[name].variants))]
                case = Case(row, choice.factory, [on_pool(sample_all_reduce, s) for s in setups])
                case.must_cross = round(least * hosts)
                case.finish = partial(self._finish, case, setups)
                cases.append(case)
            if workload is self.workload:  # the others have the same bytes
                cases += self._limit(
                    self.new_row(LIMIT, settings, *size), common, topology, round(least)
                )
            cases += self.skipped_cases(settings, *size)
        return cases

    def _limit(self, row: Measurement, setup: Setup, topology: Topology, least: int) -> list[Case]:
        """Returns the case that measures the link's or the memory's limit, if there is one."""
        if len(topology.hosts) > 1:
            return link_limit(row, self.selection.main_pool, self.launch, topology, least)
        # One rank moves nothing, and the host's memory is no limit for a GPU.
        if self.launch.ranks == 1 or self.launch.device != "cpu":
            return []
        setups = [replace(setup, variant=v) for v in range(len(limit_kernels()))]
        return [
            Case(row, self.selection.main_pool, [on_pool(sample_all_reduce, s) for s in setups])
        ]

    def _finish(self, case: Case, setups: list[Setup], pool: Pool) -> None:
        """Measures a case's rounding error and traces one step, if either was asked for."""
        setup = setups[case.chosen]
        if any(self.wires):
            case.measurement.relative_error = max(pool.call(rounding_error, setup))
        if self.traced_cases is not None:
            traces = pool.call(trace_calls, setup, self.per_step or 1)
            self.traced_cases.append(TracedCase(case.measurement, traces))
