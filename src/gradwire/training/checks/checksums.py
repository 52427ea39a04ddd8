"""Computes cheap summaries of tensors, which show whether they were edited or differ by rank."""

import ctypes
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLES_PER_TENSOR = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}

Tensors = Sequence[Tensor | None]


def versions(tensors: Tensors) -> list[tuple[int, int] | None]:
    """Returns values that change when a tensor is replaced or edited in place.

    An edit through `.data` does not change them, as torch counts no version for it.
    """
    try:
        return [None if each is None else (each.data_ptr(), each._version) for each in tensors]
    except RuntimeError:  # sparse tensors have no address, and inference tensors no version
        return []


def _sampled(count: int) -> slice:
    """Returns which of `count` elements are in the sample."""
    # Just under an even share, or all samples of a matrix could lie in one column.
    step = max((count - 1) // _SAMPLES_PER_TENSOR, 1)
    return slice(0, step * _SAMPLES_PER_TENSOR, step)


@lru_cache(maxsize=2**14)
def _sample_at(address: int, count: int, itemsize: int) -> memoryview:
    """Returns a view of the sample in raw memory. It may be read only while a tensor lies there.

    A call into torch for each tensor would cost a small model's step several percent.
    """
    memory = (ctypes.c_char * (count * itemsize)).from_address(address)
    return memoryview(memory).cast("B").cast(_FORMATS[itemsize])[_sampled(count)]


def sample_checksum(tensors: Tensors) -> int:
    """Returns a checksum of a few elements of each tensor, and of which tensors are missing."""
    parts, on_devices = [], []
    for tensor in tensors:
        if tensor is None:
            parts.append(b"-")
            continue
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
            tensor = tensor.contiguous()
        count = tensor.numel()
        if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter):
            parts.append(_sample_at(tensor.data_ptr(), count, tensor.itemsize).tobytes())
        else:
            on_devices.append(tensor.detach().as_strided((count,), (1,))[_sampled(count)])
    return _crc(on_devices, zlib.crc32(b"".join(parts)))


def full_checksum(tensors: Tensors) -> int:
    """Returns a checksum of every element. It costs one pass over the tensors' memory."""
    sums = []
    for tensor in tensors:
        if tensor is not None:
            dense = tensor.detach().to_dense()
            # A sum of integers is exact, in whatever order the threads add.
            bits = dense.view(_INTEGERS[dense.itemsize])
            sums.append(bits.sum(dtype=bits.dtype).reshape(1))
    return _crc(sums, 0)


def _crc(parts: list[Tensor], start: int) -> int:
    """Returns the CRC-32 of the tensors' bytes, continuing from the CRC `start`."""
    if not parts:
        return start
    if len({each.device for each in parts}) > 1:
        parts = [each.cpu() for each in parts]
    with torch._C._DisableAutocast():  # which refuses to join some types
        joined = torch.cat(parts)
    return zlib.crc32(joined.cpu().view(torch.uint8).numpy().data, start)
