"""Decides which tensors the engine can take, and views them as types that it supports.

A result of None leaves the call to Gloo. The decision depends only on what all ranks have in
common, so all of them choose alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.engine import TYPES
from gradwire.comm.base import Op
from gradwire.errors import UsageError

_ReduceOp: Any = dist.ReduceOp
# Keyed by number, which is how an operator's kernel receives a `ReduceOp`.
_OPS: dict[int, Op] = {
    int(_ReduceOp.SUM): "sum",
    int(_ReduceOp.AVG): "avg",
    int(_ReduceOp.MIN): "min",
    int(_ReduceOp.MAX): "max",
    int(_ReduceOp.PRODUCT): "product",
}
# Booleans are reduced as bytes, where "max" is a logical or and "min" is a logical and.
_BOOL_OPS: dict[Op, Op] = {"sum": "max", "max": "max", "product": "min", "min": "min"}
_INT_BY_ITEMSIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensors_in(value: object) -> list[Tensor]:
    """Returns the tensors in `value`, which may be a tensor or nested lists."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def refuse_lazy_views(outputs: object) -> None:
    """Raises for a conjugated or negated view. The dispatcher would send the result to a copy."""
    if any(tensor.is_conj() or tensor.is_neg() for tensor in tensors_in(outputs)):
        raise UsageError("a lazily conjugated view cannot be sent; call resolve_conj() first")


def is_plain_cpu_tensor(tensor: Tensor) -> bool:
    """Returns whether the dispatcher would pass `tensor` to a CPU kernel untouched."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_nested or tensor.is_quantized)
    )


def _on_cpu_with_one_dtype(tensors: Sequence[Tensor]) -> bool:
    return all(t.is_cpu for t in tensors) and len({t.dtype for t in tensors}) == 1


def same_numel(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def views_for_copy(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """Returns views in which the engine can copy `tensors`, or None if it cannot.

    A copy does no arithmetic, so any dtype of the same width will do.
    """
    if not tensors or not _on_cpu_with_one_dtype(tensors):
        return None
    dtype = tensors[0].dtype
    if dtype in TYPES:
        return [*tensors]
    if dtype.is_complex:
        return [torch.view_as_real(tensor.detach()) for tensor in tensors]
    return [tensor.detach().view(_INT_BY_ITEMSIZE[dtype.itemsize]) for tensor in tensors]


def views_for_reduction(tensors: Sequence[Tensor], op_id: int) -> tuple[list[Tensor], Op] | None:
    """Returns the views and the operation with which the engine reduces `tensors`, or None.

    `op_id` is the number of a `ReduceOp`.
    """
    op, views = _OPS.get(op_id), views_for_copy(tensors)
    if op is None or views is None:
        return None
    dtype = tensors[0].dtype
    if dtype == torch.bool and op in _BOOL_OPS:
        return views, _BOOL_OPS[op]
    return (views, op) if dtype in TYPES or (dtype.is_complex and op in ("sum", "avg")) else None
