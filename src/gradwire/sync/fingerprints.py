"""Cheap summaries of tensors, which show whether they were edited or differ between ranks."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLES_PER_TENSOR = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Tensors = Sequence[Tensor | None]


def stamps(tensors: Tensors) -> list[tuple[int, int] | None]:
    """Returns values that change when a tensor is replaced or edited in place.

    An edit through `.data` does not change them, as torch counts no version for it.
    """
    try:
        return [None if each is None else (each.data_ptr(), each._version) for each in tensors]
    except RuntimeError:  # sparse tensors have no address, and inference tensors no version
        return []


def _sample_of(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    count = tensor.numel()
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
        tensor = tensor.contiguous()
    if count <= _SAMPLES_PER_TENSOR:
        return tensor.as_strided((count,), (1,))
    # Just under an even share, or all samples of a matrix could lie in one column.
    stride = (count - 1) // _SAMPLES_PER_TENSOR
    return tensor.as_strided((_SAMPLES_PER_TENSOR,), (max(stride, 1),))


def sample_checksum(tensors: Tensors) -> int:
    """Returns a checksum of a few elements of each tensor, and of which tensors are missing."""
    missing = zlib.crc32(bytes(each is None for each in tensors))
    samples = [_sample_of(each) for each in tensors if each is not None]
    return _crc(samples, missing)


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
    if not parts:
        return start
    if len({each.device for each in parts}) > 1:
        parts = [each.cpu() for each in parts]
    with torch._C._DisableAutocast():  # which refuses to join some types
        joined = torch.cat(parts)
    return zlib.crc32(joined.cpu().view(torch.uint8).numpy().data, start)
