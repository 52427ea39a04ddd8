"""Runs the all-reduce benchmark on a rank."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
import torch
from torch import Tensor

from gradwire.comm.algorithms.spec import Algorithm, parse_spec
from gradwire.comm.group import host_of
from gradwire.comm.quantization.buckets import QuantizedBucket, spans_of
from gradwire.comm.quantization.collectives import QuantizedCollectives, all_to_all_on
from gradwire.comm.reducer import Reducer
from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.harness.arena import slice_arena
from gradwire.harness.hardware_limit import limit_ending, limit_kernels
from gradwire.harness.pattern import Pattern
from gradwire.harness.timing import (
    Call,
    Operation,
    RankSamples,
    common_barrier,
    get_comm,
    synchronize,
    time_operation,
)
from gradwire.launch.rank import Rank
from gradwire.results.schema import LIMIT
from gradwire.tracing.trace import Collective, StepTrace


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Tells a rank which all-reduce to run."""

    backend: str
    variant: int = 0
    # "ordinary", or "shared" for the engine's own memory.
    buffers: str
    dtype: str
    spec: str
    wire: str | None
    # The elements of each call in one operation, and the operations in a sample.
    counts: tuple[int, ...]
    batch: int
    # All cases of a run cut their tensors from one arena of this many elements.
    arena: int
    # Whether the ranks have to share cores.
    crowded: bool


def _reducers(rank: Rank, setup: Setup) -> list[Callable[[Tensor], None]]:
    """Returns the all-reduce function for each bucket, with its algorithm and wire type."""
    comm = get_comm(rank, setup.backend, setup.variant)
    if bits := QUANTIZED_BITS.get(setup.wire or ""):
        collectives = QuantizedCollectives(all_to_all_on(comm), comm.rank, rank.hosts, bits)
        buckets = (QuantizedBucket(collectives, [s], comm.device) for s in spans_of(setup.counts))
        return [bucket.all_reduce for bucket in buckets]
    spec, wire = parse_spec(setup.spec, comm.size), setup.wire and getattr(torch, setup.wire)
    host = rank.hosts[host_of(rank.hosts, comm.rank)]
    within_host = partial(get_comm, rank, setup.backend, setup.variant, host)
    return [
        comm.all_reduce
        if spec.pick(count) == Algorithm("native") and not wire
        else Reducer(
            comm, spec.pick(count), rank.hosts, within_host, wire or None, index
        ).all_reduce
        for index, count in enumerate(setup.counts)
    ]


class _AllReduce(Operation):
    """All-reduces a rank's buckets, or for the limit only rewrites them, and checks the result."""

    def __init__(self, rank: Rank, setup: Setup) -> None:
        group, dtype = rank.group, getattr(torch, setup.dtype)
        pattern: Callable[[list[int]], Pattern]
        if bits := QUANTIZED_BITS.get(setup.wire or ""):
            exact_in = torch.uint8
            pattern = partial(Pattern.of_signs, bits=bits, dtype=dtype, device=group.device)
        else:
            exact_in = getattr(torch, setup.wire or setup.dtype)
            facts = {"ranks": group.size, "dtype": dtype, "device": group.device}
            pattern = partial(Pattern.of_ranks, **facts, exact_in=exact_in)
        self._inputs = pattern([group.rank])
        allocate: Callable[[], Tensor] = partial(
            torch.zeros, setup.arena, dtype=dtype, device=group.device
        )
        self._ending: list[Call] = []
        if setup.backend == LIMIT:
            functions = [limit_kernels()[setup.variant]] * len(setup.counts)
            self._outputs = self._inputs.inverted()
            self.path = f"memory, kernel {setup.variant}"
            self._ending = limit_ending(rank, setup.crowded)
        else:
            functions = _reducers(rank, setup)
            self._outputs = pattern([*range(group.size)])
            comm = get_comm(rank, setup.backend, setup.variant)
            self.path = comm.path(exact_in)
            if setup.buffers == "shared":
                allocate = partial(comm.allocate, setup.arena, dtype)
        arena = rank.cached((setup.buffers, setup.dtype, setup.arena), allocate)
        self.tensors = slice_arena(arena, setup.counts * setup.batch)
        self._functions = functions * setup.batch

    def prepare(self, sample: int) -> None:
        self._inputs.fill(self.tensors, sample)

    def calls(self) -> list[Call]:
        return [*zip(self._functions, self.tensors, strict=True), *self._ending]

    def validate(self, sample: int) -> str | None:
        return self._outputs.validate(self.tensors, sample)


def _operation(rank: Rank, setup: Setup) -> _AllReduce:
    return rank.cached(setup, lambda: _AllReduce(rank, setup))


def sample_all_reduce(rank: Rank, setup: Setup, first: int, count: int) -> RankSamples:
    return time_operation(rank, _operation(rank, setup), first, count)


def rounding_error(rank: Rank, setup: Setup) -> float:
    """Returns the error of a sum of normal values against that in float64, as a ratio of norms."""
    operation, group = _operation(rank, setup), rank.group
    noise = partial(Pattern.of_noise, dtype=getattr(torch, setup.dtype), device=group.device)
    noise([group.rank]).fill(operation.tensors, 0)
    functions: list[Callable[[Tensor], object]] = []
    # New reducers for each sum, or error feedback would add one sum's error to the next.
    for _ in range(setup.batch):
        functions += _reducers(rank, setup)
    for function, tensor in zip(functions, operation.tensors, strict=True):
        function(tensor)
    return noise([*range(group.size)]).relative_error(operation.tensors, 0)


def trace_calls(rank: Rank, setup: Setup, calls: int) -> StepTrace:
    """Returns a trace of one step, in which each bucket's all-reduce is a collective."""
    operation, align = _operation(rank, setup), common_barrier(rank)
    operation.prepare(0)
    synchronize(rank)
    align()
    align()
    trace = StepTrace(source="allreduce", rank=rank.group.rank, step=0)
    origin, start, buckets = time.perf_counter(), 0.0, len(setup.counts)
    for index, (function, tensor) in enumerate(operation.calls()[: calls * buckets]):
        function(tensor)
        synchronize(rank)
        end = time.perf_counter() - origin
        trace.collectives.append(
            Collective(f"bucket {index % buckets}", start, end, bytes=tensor.nbytes)
        )
        start = end
    return trace
