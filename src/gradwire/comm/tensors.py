"""Turns tensors into the contiguous memory that backends move, and detects aliasing."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from gradwire.errors import UsageError


def as_contiguous(tensor: Tensor) -> Tensor:
    """Returns `tensor` if it is contiguous, and otherwise a contiguous copy."""
    if tensor.is_contiguous():
        return tensor
    if tensor.layout != torch.strided:
        raise UsageError("sparse tensors cannot be sent; convert with to_dense() if you mean to")
    return tensor.detach().contiguous()


def copy_back(tensor: Tensor, dense: Tensor) -> None:
    """Copies a result from `dense` to `tensor`, unless they are the same tensor."""
    if dense is not tensor:
        tensor.data.copy_(dense)  # as with Gloo, autograd does not count it as a change


def flat_view(tensor: Tensor) -> Tensor:
    """Returns a one-dimensional view of a contiguous tensor.

    `view(-1)` will not do, because it keeps the stride of a tensor with a single element.
    """
    return tensor.data.as_strided((tensor.numel(),), (1,))


def split_evenly(whole: Tensor, count: int) -> list[Tensor]:
    """Returns `count` equal, flat views that together cover a contiguous tensor."""
    return [*flat_view(whole).view(count, whole.numel() // count)]


def _address_range(tensor: Tensor) -> tuple[int, int]:
    """Returns the address of the tensor's first byte, and the address just past its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def any_overlap(tensors: Sequence[Tensor]) -> bool:
    """Returns whether any two tensors share memory, or lie in each other's gaps."""
    spans = sorted(_address_range(tensor) for tensor in tensors if tensor.numel())
    return any(a[1] > b[0] for a, b in pairwise(spans))


def copy_if_aliased(share: Tensor, others: Sequence[Tensor], own_address: int) -> Tensor:
    """Returns `share`, or a copy if it overlaps `others` anywhere but at `own_address`."""
    start, stop = _address_range(share)
    overlaps = sum(start < last and first < stop for first, last in map(_address_range, others))
    return share.detach().clone() if overlaps > (start == own_address) else share
