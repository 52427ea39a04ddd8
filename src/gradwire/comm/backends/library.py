"""Supplies what other libraries lack of the `Comm` interface: averages, and some dtypes."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Finish, Op, finished, then
from gradwire.comm.tensors import flat_view


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Returns a dtype in which a sum of `dtype` does not overflow on its way to an average."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def divide_(total: Tensor, count: int) -> Tensor:
    """Divides `total` by `count` in place and returns it. Integers are rounded toward zero."""
    return total.data.div_(count, rounding_mode=None if total.is_floating_point() else "trunc")


def as_bytes(tensor: Tensor) -> Tensor:
    return flat_view(tensor).view(torch.uint8)


class LibraryComm(Comm):
    """Computes averages, and reductions of `missing_types`, in a wider dtype.

    A subclass's `_library_` methods are therefore never asked for either.
    """

    missing_types: frozenset[torch.dtype] = frozenset()

    @abstractmethod
    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None: ...

    @abstractmethod
    def _library_reduce(self, tensor: Tensor, root: int, op: Op) -> None: ...

    @abstractmethod
    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None: ...

    def _widening_note(self, dtype: torch.dtype) -> str:
        """Returns the words to add to `path` if `dtype` has to be widened."""
        return f", widened to {wide_type(dtype)}" if dtype in self.missing_types else ""

    def start_sum(self, flat: Tensor) -> Finish:
        """Starts an all-reduce that sums. By default it has finished when this returns."""
        self._all_reduce(flat, "sum")
        return finished

    def start_all_reduce_mean(self, flat: Tensor) -> Finish:
        return self._start_mean(partial(self.start_sum, flat), flat, flat)

    def _start_mean(self, start_sum: Callable[[], Finish], addend: Tensor, total: Tensor) -> Finish:
        """Turns a sum of each rank's `addend`, into `total`, into their mean.

        16-bit floats are divided first, as DDP does, so that their sum can travel in 16 bits.
        """
        if wide_type(addend.dtype) == addend.dtype:
            return then(start_sum(), partial(divide_, total, self.size))
        divide_(addend, self.size)
        return start_sum()

    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        if op != "avg" and tensor.dtype not in self.missing_types:
            self._library_all_reduce(tensor, op)
            return
        wide = tensor.data.to(wide_type(tensor.dtype))
        self._library_all_reduce(wide, "sum" if op == "avg" else op)
        self._narrow(tensor, wide, op)

    def _reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        if op != "avg" and tensor.dtype not in self.missing_types:
            self._library_reduce(tensor, root, op)
            return
        wide = tensor.data.to(wide_type(tensor.dtype))
        self._library_reduce(wide, root, "sum" if op == "avg" else op)
        if self.rank == root:
            self._narrow(tensor, wide, op)

    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        if op != "avg" and share.dtype not in self.missing_types:
            self._library_reduce_scatter(share, whole, op)
            return
        wide = torch.empty_like(share, dtype=wide_type(share.dtype))
        self._library_reduce_scatter(wide, whole.data.to(wide.dtype), "sum" if op == "avg" else op)
        self._narrow(share, wide, op)

    def _narrow(self, tensor: Tensor, wide: Tensor, op: Op) -> None:
        """Copies the result `wide` into `tensor`, after dividing it if `op` is an average."""
        tensor.data.copy_(divide_(wide, self.size) if op == "avg" else wide)
