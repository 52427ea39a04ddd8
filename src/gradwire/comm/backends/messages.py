"""The collectives of a backend that has only messages, and how such a message is described."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import Step, servers, steps_of, tree
from gradwire.comm.backends.library import LibraryComm
from gradwire.comm.base import Op
from gradwire.comm.run_steps import run_steps
from gradwire.comm.tensors import flat_view, shares_of
from gradwire.errors import MismatchError, UsageError

# Below this, the number of steps matters more than an even load on the links.
_LATENCY_BOUND_BYTES = 256 * 1024


def algorithm_for(nbytes: int) -> str:
    return "halving" if nbytes < _LATENCY_BOUND_BYTES else "ring"


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor, which the view keeps alive. Cheaper than through NumPy."""
    if not tensor.is_cpu:
        raise UsageError(f"this backend cannot send a tensor on {tensor.device}; use gloo or nccl")
    return _memory_at(tensor.data_ptr(), tensor.nbytes, tensor)


# ctypes makes a class for each length and never frees it, so one huge class serves all lengths.
class _Anything(ctypes.Array[ctypes.c_ubyte]):
    _type_, _length_ = ctypes.c_ubyte, 2**46
    owner: object


def _memory_at(address: int, nbytes: int, owner: object) -> memoryview:
    memory = _Anything.from_address(address or 1)  # an empty tensor has none
    memory.owner = owner
    return memoryview(memory).cast("B")[:nbytes]


def read_only(buffer: Any, dtype: torch.dtype) -> Tensor:
    """A library's own memory as a flat tensor. Torch would warn that it cannot protect it."""
    array = np.frombuffer(buffer, np.uint8)
    if not len(array):
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(_memory_at(array.ctypes.data, len(array), array), dtype=dtype)


def contents(tensor: Tensor) -> str:
    """What both ends of a message have to agree on."""
    return f"{tensor.numel()} x {tensor.dtype}"


def disagreement(sender: int, sent: str, receiver: int, expected: str) -> MismatchError:
    return MismatchError(
        f"the ranks disagree: rank {sender} sent {sent} but rank {receiver} expected {expected}"
    )


class MessageComm(LibraryComm):
    def _run(self, steps: list[Step], flat: Tensor, op: Op = "sum") -> None:
        run_steps(self, range(self.size), steps, flat, op)

    def barrier(self) -> None:
        self._library_all_reduce(torch.zeros(self.size, dtype=torch.uint8), "sum")

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        flat = flat_view(tensor)
        self._run(steps_of(algorithm_for(flat.nbytes), self.rank, self.size, len(flat)), flat, op)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._run(tree(self.rank, self.size, tensor.numel(), root), flat_view(tensor))

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        flat = flat_view(whole).clone()  # the caller's must stay as it is
        self._run(servers(self.rank, self.size, len(flat), self.size, 0)[:1], flat, op)
        flat_view(share).copy_(shares_of(flat, self.size)[self.rank])

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        flat = flat_view(whole)
        shares_of(flat, self.size)[self.rank].copy_(flat_view(share))
        self._run(servers(self.rank, self.size, len(flat), self.size, 0)[1:], flat)
