"""Rounds blocks of float32 values to 8 or 4 bits, and back.

The values have the shape (..., BLOCK). An encoded block is a row of int32 words. The first holds
the bits of a float32 scale, and the other w hold signed codes, so that a value is code x scale.
Word j holds the codes of the values j, j + w, j + 2w and so on, from its lowest bits up, which
vectors of any width can pack with shifts alone.

A block that holds an infinity or a NaN gets the scale NaN, so all of it decodes as NaN.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.wire import BLOCK

_core: Any = None
with contextlib.suppress(ImportError):  # Gradwire may be installed without its C++ core
    from gradwire import _core

# Between these a block's scale neither vanishes nor overflows.
_SMALLEST, _LARGEST = 2.0**-100, 2.0**127


def empty_encoded(like: Tensor, bits: int, rows: int | None = None) -> Tensor:
    """Returns room for the encoded blocks of `like`, with `rows` as its first size if given."""
    shape = len(like) if rows is None else rows, *like.shape[1:-1], 1 + BLOCK * bits // 32
    return like.new_empty(shape, dtype=torch.int32)


def scales_of(encoded: Tensor) -> Tensor:
    return encoded[..., :1].view(torch.float32)


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Returns the position of each code in a word, as a column."""
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device).unsqueeze(1)


def plain_quantize_(values: Tensor, bits: int) -> Tensor:
    """Does `quantize_` with torch's operators, on any device and without waiting for it."""
    largest = values.abs().amax(-1, keepdim=True)
    finite = largest < _LARGEST
    usable = finite & (largest >= _SMALLEST)
    # To divide by a plain number, torch may multiply by its reciprocal, which rounds differently.
    scales = torch.where(usable, largest / torch.full_like(largest, 2 ** (bits - 1) - 1), 0)
    codes = torch.where(usable, (values / scales).round_(), 0)
    values.sub_(codes * scales).masked_fill_(~finite, 0)
    fields = codes.int().unflatten(-1, (32 // bits, -1)) & (2**bits - 1)
    words = (fields << _shifts(bits, values.device)).sum(-2, dtype=torch.int32)
    return torch.cat([scales.masked_fill_(~finite, torch.nan).view(torch.int32), words], -1)


def plain_dequantize(encoded: Tensor, values: Tensor, bits: int, add: bool = False) -> None:
    """Does `dequantize` with torch's operators, on any device."""
    on_top = encoded[..., 1:].unsqueeze(-2) << (32 - bits - _shifts(bits, values.device))
    decoded = (on_top >> (32 - bits)).flatten(-2).float().mul_(scales_of(encoded))
    (values.add_ if add else values.copy_)(decoded)


def _suits_core(values: Tensor) -> bool:
    """Returns whether the core can take `values`, whose address it has to trust."""
    is_plain = values.is_cpu and values.is_contiguous() and values.dtype == torch.float32
    return bool(_core) and is_plain and values.shape[-1] == BLOCK


def quantize_(values: Tensor, bits: int) -> Tensor:
    """Returns the encoded blocks, and leaves in `values` what the rounding lost.

    That is zero for a block with an infinity or a NaN.
    """
    if not _suits_core(values):
        return plain_quantize_(values, bits)
    encoded = empty_encoded(values, bits)
    _core.quantize(bits, values.data_ptr(), encoded.data_ptr(), values.numel() // BLOCK, False)
    return encoded


def dequantize(encoded: Tensor, values: Tensor, bits: int, add: bool = False) -> None:
    """Writes the values of encoded blocks into `values`, or with `add`, adds them to it."""
    blocks = values.numel() // BLOCK
    fits = encoded.is_contiguous() and encoded.nbytes == blocks * (4 + BLOCK * bits // 8)
    if _suits_core(values) and encoded.is_cpu and fits:
        _core.dequantize(bits, encoded.data_ptr(), values.data_ptr(), blocks, add, False)
    else:
        plain_dequantize(encoded, values, bits, add)
