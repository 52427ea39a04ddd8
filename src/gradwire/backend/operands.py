"""Which tensors the engine takes, and as what. The answer is None for those that are Gloo's.

It depends only on what all ranks have in common, so all of them choose alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.base import Op
from gradwire.comm.engine import TYPES
from gradwire.errors import UsageError

_OPS: dict[Any, Op] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.PRODUCT: "product",
}
_ON_TRUTHS: dict[Op, Op] = {"sum": "max", "max": "max", "product": "min", "min": "min"}
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _unwrapped(tensor: Tensor) -> Tensor:
    """What is true of one rank's tensor alone must not decide which way a call goes."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # its module is slow to import
        tensor = tensor.wait()  # type: ignore[attr-defined]
    if tensor.is_conj() or tensor.is_neg():
        raise UsageError("a lazily conjugated view cannot be sent; call resolve_conj() first")
    return tensor


def _plain(tensor: Tensor) -> bool:
    """Whether its values are simply the memory that it points to."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    odd = wrapper or tensor.is_quantized or tensor.is_nested
    return tensor.is_cpu and tensor.layout == torch.strided and not odd


def _ready(tensors: Sequence[Tensor]) -> bool:
    return all(map(_plain, tensors)) and len({each.dtype for each in tensors}) == 1


def alike(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def moving(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """For a copy, any type will do that has the same width."""
    tensors = [*map(_unwrapped, tensors)]
    if not tensors or not _ready(tensors):
        return None
    dtype = tensors[0].dtype
    if dtype in TYPES:
        return [*tensors]
    if dtype.is_complex:
        return [torch.view_as_real(each.detach()) for each in tensors]
    return [each.detach().view(_BY_WIDTH[dtype.itemsize]) for each in tensors]


def reducing(tensors: Sequence[Tensor], opts: Any) -> tuple[list[Tensor], Op] | None:
    op, views = _OPS.get(opts.reduceOp.op), moving(tensors)
    if op is None or views is None:
        return None
    dtype = tensors[0].dtype
    if dtype == torch.bool and op in _ON_TRUTHS:
        return views, _ON_TRUTHS[op]
    return (views, op) if dtype in TYPES or (dtype.is_complex and op in ("sum", "avg")) else None
