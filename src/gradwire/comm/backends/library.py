"""What other libraries lack of the interface: averages, and some element types."""

from abc import abstractmethod

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Op
from gradwire.comm.tensors import flat_view


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """A type in which a sum of these does not overflow on its way to an average."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64


def divide_(total: Tensor, count: int) -> Tensor:
    return total.data.div_(count, rounding_mode=None if total.is_floating_point() else "trunc")


def as_bytes(tensor: Tensor) -> Tensor:
    return flat_view(tensor).view(torch.uint8)


class LibraryComm(Comm):
    """A backend whose library is never asked for an average, or a type in `missing_types`."""

    missing_types: frozenset[torch.dtype] = frozenset()

    @abstractmethod
    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None: ...

    @abstractmethod
    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None: ...

    def _widening(self, dtype: torch.dtype) -> str:
        return f", widened to {wide_type(dtype)}" if dtype in self.missing_types else ""

    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        if op != "avg" and tensor.dtype not in self.missing_types:
            self._library_all_reduce(tensor, op)
            return
        wide = tensor.data.to(wide_type(tensor.dtype))
        self._library_all_reduce(wide, "sum" if op == "avg" else op)
        self._narrow(tensor, wide, op)

    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        if op != "avg" and share.dtype not in self.missing_types:
            self._library_reduce_scatter(share, whole, op)
            return
        wide = torch.empty_like(share, dtype=wide_type(share.dtype))
        self._library_reduce_scatter(wide, whole.data.to(wide.dtype), "sum" if op == "avg" else op)
        self._narrow(share, wide, op)

    def _narrow(self, tensor: Tensor, wide: Tensor, op: Op) -> None:
        tensor.data.copy_(divide_(wide, self.size) if op == "avg" else wide)
