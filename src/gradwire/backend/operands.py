"""Which tensors the engine takes, and as what. The answer is None for those that are Gloo's.

It depends only on what all ranks have in common, so all of them choose alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.engine import TYPES
from gradwire.comm.base import Op
from gradwire.errors import UsageError

_KINDS: Any = dist.ReduceOp
# By their numbers, which is how an operator's kernel gets them.
_OPS: dict[int, Op] = {
    int(_KINDS.SUM): "sum",
    int(_KINDS.AVG): "avg",
    int(_KINDS.MIN): "min",
    int(_KINDS.MAX): "max",
    int(_KINDS.PRODUCT): "product",
}
_ON_TRUTHS: dict[Op, Op] = {"sum": "max", "max": "max", "product": "min", "min": "min"}
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def tensors_in(value: object) -> list[Tensor]:
    """Returns the tensors in `value`, which may be a tensor or nested lists."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def refuse_lazy_views(outputs: object) -> None:
    """Raises for a conjugated or negated view. The dispatcher would send the result to a copy."""
    if any(each.is_conj() or each.is_neg() for each in tensors_in(outputs)):
        raise UsageError("a lazily conjugated view cannot be sent; call resolve_conj() first")


def is_ordinary(tensor: Tensor) -> bool:
    """Returns whether the dispatcher would pass `tensor` to a CPU kernel untouched."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor.is_nested or tensor.is_quantized)
    )


def _ready(tensors: Sequence[Tensor]) -> bool:
    return all(each.is_cpu for each in tensors) and len({each.dtype for each in tensors}) == 1


def alike(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def moving(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """For a copy, any type will do that has the same width."""
    if not tensors or not _ready(tensors):
        return None
    dtype = tensors[0].dtype
    if dtype in TYPES:
        return [*tensors]
    if dtype.is_complex:
        return [torch.view_as_real(each.detach()) for each in tensors]
    return [each.detach().view(_BY_WIDTH[dtype.itemsize]) for each in tensors]


def reducing(tensors: Sequence[Tensor], kind: int) -> tuple[list[Tensor], Op] | None:
    op, views = _OPS.get(kind), moving(tensors)
    if op is None or views is None:
        return None
    dtype = tensors[0].dtype
    if dtype == torch.bool and op in _ON_TRUTHS:
        return views, _ON_TRUTHS[op]
    return (views, op) if dtype in TYPES or (dtype.is_complex and op in ("sum", "avg")) else None
