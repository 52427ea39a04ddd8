"""Builds the collectives from sends and receives, for backends that have nothing else."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import (
    Step,
    parameter_server,
    steps_of,
    tree_broadcast,
    tree_reduce,
)
from gradwire.comm.backends.library import LibraryComm
from gradwire.comm.base import Op
from gradwire.comm.run_steps import run_steps
from gradwire.comm.tensors import flat_view, split_evenly
from gradwire.errors import MismatchError, UsageError

# Below this, the number of steps matters more than an even load on the links.
_LATENCY_BOUND_BYTES = 256 * 1024


def algorithm_for(nbytes: int) -> str:
    """Returns the name of the all-reduce algorithm that suits a tensor of `nbytes`."""
    return "halving" if nbytes < _LATENCY_BOUND_BYTES else "ring"


def memory_of(tensor: Tensor) -> memoryview:
    """Returns the bytes of a contiguous tensor, as a view that keeps the tensor alive.

    This is cheaper than going through NumPy.
    """
    if not tensor.is_cpu:
        raise UsageError(f"this backend cannot send a tensor on {tensor.device}; use gloo or nccl")
    return _memory_at(tensor.data_ptr(), tensor.nbytes, tensor)


class _AnyLengthArray(ctypes.Array[ctypes.c_ubyte]):
    """Views memory of any length, since ctypes would make a class for each and never free it."""

    _type_, _length_ = ctypes.c_ubyte, 2**46
    owner: object


def _memory_at(address: int, nbytes: int, owner: object) -> memoryview:
    """Returns a view of `nbytes` at `address`, which keeps `owner` alive."""
    memory = _AnyLengthArray.from_address(address or 1)  # an empty tensor has no address
    memory.owner = owner
    return memoryview(memory).cast("B")[:nbytes]


def tensor_from_buffer(buffer: Any, dtype: torch.dtype) -> Tensor:
    """Returns a library's read-only `buffer` as a flat tensor, which must not be written to.

    Given the buffer itself, `torch.frombuffer` would warn that it cannot protect it.
    """
    array = np.frombuffer(buffer, np.uint8)
    if not len(array):
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(_memory_at(array.ctypes.data, len(array), array), dtype=dtype)


def signature_of(tensor: Tensor) -> str:
    """Returns the tensor's length and dtype as text, on which both ends of a message must agree."""
    return f"{tensor.numel()} x {tensor.dtype}"


def mismatch_error(sender: int, sent: str, receiver: int, expected: str) -> MismatchError:
    return MismatchError(
        f"the ranks disagree: rank {sender} sent {sent} but rank {receiver} expected {expected}"
    )


class MessageComm(LibraryComm):
    """Implements every collective with the `_isend` and `_irecv` of a subclass."""

    def _run(self, steps: list[Step], flat: Tensor, op: Op = "sum") -> None:
        run_steps(self, range(self.size), steps, flat, op)

    def barrier(self) -> None:
        self._library_all_reduce(torch.zeros(self.size, dtype=torch.uint8), "sum")

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        flat = flat_view(tensor)
        self._run(steps_of(algorithm_for(flat.nbytes), self.rank, self.size, len(flat)), flat, op)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._run(tree_broadcast(self.rank, self.size, tensor.numel(), root), flat_view(tensor))

    def _library_reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        flat, steps = flat_view(tensor), tree_reduce(self.rank, self.size, tensor.numel(), root)
        passes_sums_on = self.rank != root and any(step.adds for step in steps)
        self._run(steps, flat.clone() if passes_sums_on else flat, op)

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        flat = flat_view(whole).clone()  # the caller's input must stay as it is
        self._run(parameter_server(self.rank, self.size, len(flat), self.size, 0)[:1], flat, op)
        flat_view(share).copy_(split_evenly(flat, self.size)[self.rank])

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        flat = flat_view(whole)
        split_evenly(flat, self.size)[self.rank].copy_(flat_view(share))
        self._run(parameter_server(self.rank, self.size, len(flat), self.size, 0)[1:], flat)
