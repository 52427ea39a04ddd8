"""Tensors as the runs of memory that backends move."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from gradwire.errors import UsageError


def packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    if tensor.layout != torch.strided:
        raise UsageError("sparse tensors cannot be sent; convert with to_dense() if you mean to")
    return tensor.detach().contiguous()


def unpack(tensor: Tensor, dense: Tensor) -> None:
    if dense is not tensor:
        tensor.data.copy_(dense)  # as with Gloo, autograd does not count it as a change


def flat_view(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor. Not view(-1), which keeps the stride of a lone element."""
    return tensor.data.as_strided((tensor.numel(),), (1,))


def shares_of(whole: Tensor, count: int) -> list[Tensor]:
    """A contiguous tensor in `count` equal, flat parts."""
    return [*flat_view(whole).view(count, whole.numel() // count)]


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def overlap(tensors: Sequence[Tensor]) -> bool:
    """Whether any two share memory, or lie in each other's gaps."""
    spans = sorted(_span(each) for each in tensors if each.numel())
    return any(a[1] > b[0] for a, b in pairwise(spans))


def apart(share: Tensor, others: Sequence[Tensor], own_place: int) -> Tensor:
    """`share`, or a copy if it lies among the others anywhere but at the address `own_place`."""
    start, stop = _span(share)
    inside = sum(start < last and first < stop for first, last in map(_span, others))
    return share.detach().clone() if inside > (start == own_place) else share
