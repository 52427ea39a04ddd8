"""Implements the `mpi` backend on mpi4py, for ranks that an mpiexec started.

The collectives are MPI's blocking ones, which are its fastest and cannot be given a deadline. The
launcher supplies one, by ending ranks that do not answer.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mpi4py import MPI
from torch import Tensor

from gradwire.comm.backends.library import LibraryComm, as_bytes
from gradwire.comm.base import Handle, Op
from gradwire.comm.group import Group
from gradwire.comm.run_steps import COMBINE
from gradwire.comm.tensors import flat_view
from gradwire.comm.timeouts import ADVICE
from gradwire.errors import UnavailableError, UsageError, WaitTimeoutError

_TYPES = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.float16: MPI.UINT16_T,
    torch.bfloat16: MPI.UINT16_T,
    torch.int8: MPI.INT8_T,
    torch.uint8: MPI.UINT8_T,
    torch.int16: MPI.INT16_T,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
}
_OPS = {"sum": MPI.SUM, "min": MPI.MIN, "max": MPI.MAX, "product": MPI.PROD}

# MPI has no standard 16-bit floats. They travel as they are, and torch does the arithmetic.
_HALF_DTYPES = (torch.float16, torch.bfloat16)

# Before MPI 4 a count is a C int.
_MAX_ELEMENTS = 2**30
# Shares that are longer than that go through a buffer of this many elements.
_STAGED_ELEMENTS = 2**24


def library() -> str:
    """Returns the name and version of the MPI library that mpi4py has loaded."""
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _combine(dtype: torch.dtype, op: Op, source: Any, target: Any, _: MPI.Datatype) -> None:
    """Reduces the buffer `source` into `target` with torch, as a user-defined MPI operation."""
    if len(target):
        result = torch.frombuffer(target, dtype=dtype)
        COMBINE[op](torch.frombuffer(source, dtype=dtype), result, out=result)


def _buffer_spec(tensor: Tensor) -> tuple[MPI.buffer, MPI.Datatype]:
    """Returns a contiguous tensor as the buffer and datatype that mpi4py takes."""
    if not tensor.is_cpu or tensor.dtype not in _TYPES:
        raise UsageError(f"mpi cannot send {tensor.dtype} on {tensor.device}; use gloo or nccl")
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), _TYPES[tensor.dtype]


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Splits a tensor into pieces whose lengths fit MPI's counts."""
    if tensor.numel() <= _MAX_ELEMENTS:
        return (tensor,)
    return tensor.detach().view(-1).split(_MAX_ELEMENTS)  # type: ignore[no-any-return]


def _staged_pieces(whole: Tensor, ranks: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Cuts every rank's share of `whole` at the same places.

    Yields the range within a share, a view with that range of each share as a row, and a
    contiguous buffer of the same shape, which is what MPI needs.
    """
    shares = flat_view(whole).view(ranks, -1)
    length = max(1, _STAGED_ELEMENTS // ranks)
    buffer = shares.new_empty(ranks * length)
    for start in range(0, shares.shape[1], length):
        span = slice(start, start + length)
        rows = shares[:, span]
        yield span, rows, buffer[: rows.numel()].view(rows.shape)


@dataclass
class _Transfer:
    """Tracks the requests of one send or receive, which it polls so as to keep a deadline."""

    requests: list[MPI.Request]
    tensor: Tensor  # MPI holds only its address
    what: str
    timeout: float

    def wait(self) -> None:
        deadline = time.monotonic() + self.timeout
        while not MPI.Request.Testall(self.requests):
            if time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"{self.what} did not finish within the timeout of {self.timeout:g} s; {ADVICE}"
                )
            os.sched_yield()


class Mpi(LibraryComm):
    """Communicates through an MPI communicator of its own, made from COMM_WORLD."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        world = MPI.COMM_WORLD
        members = group.members or range(group.size)
        if world.rank != members[group.rank] or world.size <= max(members):
            raise UnavailableError(
                f"MPI sees rank {world.rank} of {world.size} in rank {group.rank} of {group.size}; "
                "use the mpiexec of the MPI that mpi4py loads"
            )
        whole = group.size == world.size
        self._comm = world.Dup() if whole else world.Create_group(world.group.Incl(members))
        self._custom_ops: dict[tuple[torch.dtype, str], MPI.Op] = {}

    def path(self, dtype: torch.dtype) -> str:
        return library() + (", adding in torch" if dtype in _HALF_DTYPES else "")

    def _op(self, dtype: torch.dtype, op: Op) -> MPI.Op:
        """Returns MPI's operation for `op`, or for 16-bit floats one that torch computes."""
        if dtype not in _HALF_DTYPES:
            return _OPS[op]
        if (dtype, op) not in self._custom_ops:
            self._custom_ops[dtype, op] = MPI.Op.Create(partial(_combine, dtype, op), commute=True)
        return self._custom_ops[dtype, op]

    def barrier(self) -> None:
        self._comm.Barrier()

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        for piece in _pieces(tensor):
            self._comm.Allreduce(MPI.IN_PLACE, _buffer_spec(piece), self._op(piece.dtype, op))

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        # MPI forbids the two to overlap.
        overlap = share.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
        result = torch.empty_like(share) if overlap else share
        combine = self._op(share.dtype, op)
        if share.numel() <= _MAX_ELEMENTS:
            self._comm.Reduce_scatter_block(_buffer_spec(whole), _buffer_spec(result), combine)
        else:
            for span, rows, staged in _staged_pieces(whole, self.size):
                staged.copy_(rows)
                piece = flat_view(result)[span]
                self._comm.Reduce_scatter_block(_buffer_spec(staged), _buffer_spec(piece), combine)
        share.detach().copy_(result)

    def _library_reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        for piece in _pieces(tensor):
            spec = _buffer_spec(piece)
            source, total = (MPI.IN_PLACE, spec) if self.rank == root else (spec, None)
            self._comm.Reduce(source, total, self._op(piece.dtype, op), root)

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        if sent.numel() > _MAX_ELEMENTS:
            return super().all_to_all(received, sent)
        return self._comm.Alltoall(_buffer_spec(sent), _buffer_spec(received))

    def gather(self, whole: Tensor, share: Tensor, root: int) -> None:
        if share.numel() > _MAX_ELEMENTS:
            return super().gather(whole, share, root)
        return self._comm.Gather(_buffer_spec(share), _buffer_spec(whole), root)

    def scatter(self, share: Tensor, whole: Tensor, root: int) -> None:
        if share.numel() > _MAX_ELEMENTS:
            return super().scatter(share, whole, root)
        return self._comm.Scatter(_buffer_spec(whole), _buffer_spec(share), root)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        for piece in _pieces(as_bytes(tensor)):
            self._comm.Bcast(_buffer_spec(piece), root)

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        as_bytes(whole).view(self.size, share.nbytes)[self.rank].copy_(as_bytes(share))
        if whole.numel() // self.size <= _MAX_ELEMENTS:
            self._comm.Allgather(MPI.IN_PLACE, _buffer_spec(whole))
            return
        for _, rows, staged in _staged_pieces(whole, self.size):
            staged[self.rank].copy_(rows[self.rank])
            self._comm.Allgather(MPI.IN_PLACE, _buffer_spec(staged))
            rows.copy_(staged)

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        requests = [self._comm.Isend(_buffer_spec(piece), peer, tag) for piece in _pieces(tensor)]
        return _Transfer(requests, tensor, f"send to rank {peer}", self.timeout)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        requests = [self._comm.Irecv(_buffer_spec(piece), peer, tag) for piece in _pieces(tensor)]
        return _Transfer(requests, tensor, f"recv from rank {peer}", self.timeout)

    def close(self) -> None:
        while self._custom_ops:
            self._custom_ops.popitem()[1].Free()
        self._comm.free()
