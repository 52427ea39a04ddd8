"""Writes and reads a safetensors file in chunks.

The file is the length of its header, the header in JSON, and then the bytes of each tensor. The
safetensors library takes only a path or a whole file in memory. Our ranks need not share a disk
with the file, and a second copy of a model may not fit in their memory.
"""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from gradwire.comm.tensors import flat_view

_LENGTH_BYTES = 8
# The library refuses a longer header too.
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"


class Entry(msgspec.Struct, frozen=True):
    """Describes one tensor of a file. `dtype` is the format's name for its type, such as F32."""

    name: str
    dtype: str
    shape: list[int]

    @property
    def itemsize(self) -> int:
        return _torch_dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


@functools.cache
def dtype_name(dtype: torch.dtype) -> str | None:
    """Returns the format's name for a type, or None if the library cannot write and read it."""
    try:
        sample = safetensors.torch.save({"sample": torch.empty(0, dtype=dtype, device="cpu")})
        safetensors.torch.load(sample)
    except Exception:  # which one it raises depends on the library's version
        return None
    return str(json.loads(sample[_LENGTH_BYTES:])["sample"]["dtype"])


@functools.cache
def _torch_dtype(name: str) -> torch.dtype:
    """Returns the dtype for one of the format's names, by loading an empty tensor of it."""
    sample = _with_length({"sample": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}})
    return safetensors.torch.load(sample)["sample"].dtype


def memory_of(tensor: Tensor) -> memoryview:
    """Returns a tensor's bytes in the file's order. A contiguous CPU tensor is not copied."""
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    return flat_view(dense).view(torch.uint8).numpy().data


def _with_length(header: dict[str, Any]) -> bytes:
    """Returns the encoded header, after the eight bytes that give its length."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors that follow are aligned
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def header_of(entries: list[Entry], metadata: dict[str, str]) -> bytes:
    """Returns all of the file that comes before the bytes of these tensors, in this order."""
    header: dict[str, Any] = {_METADATA: metadata}
    end = 0
    for entry in entries:
        start, end = end, end + entry.nbytes
        fields = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]}
        header[entry.name] = fields
    return _with_length(header)


def _entries_in(header: dict[str, Any]) -> list[Entry]:
    """Returns the tensors in the file's order, after checking that they follow without gaps."""
    entries, end = [], 0
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        entry = msgspec.convert(header[name] | {"name": name}, Entry)
        if header[name]["data_offsets"] != [end, end + entry.nbytes]:
            raise ValueError(f"the place of {name} does not match its shape")
        entries.append(entry)
        end += entry.nbytes
    return entries


class TensorReader:
    """Reads a file from chunks of any size, and copies them straight into new tensors.

    A file that is not valid raises an error, which may be of any kind.
    """

    def __init__(self) -> None:
        self.metadata: dict[str, str] = {}
        self.entries: list[Entry] = []
        self.tensors: dict[str, Tensor] = {}
        self._buffers = self._next_buffers()
        self._unfilled: memoryview | None = next(self._buffers)

    def _next_buffers(self) -> Iterator[memoryview]:
        """Yields the memory for each part of the file. It is full when the next is asked for."""
        prefix = bytearray(_LENGTH_BYTES)
        yield memoryview(prefix)
        length = int.from_bytes(prefix, "little")
        if not 0 < length <= _LONGEST_HEADER:
            raise ValueError("it does not start with a safetensors header")
        text = bytearray(length)
        yield memoryview(text)
        header = json.loads(text.decode())
        self.metadata = header.pop(_METADATA, {})
        self.entries = _entries_in(header)
        for entry in self.entries:
            tensor = torch.empty(entry.shape, dtype=_torch_dtype(entry.dtype), device="cpu")
            self.tensors[entry.name] = tensor
            if entry.nbytes:
                yield memory_of(tensor)

    def add(self, chunk: bytes) -> None:
        """Takes the next bytes of the file."""
        rest = memoryview(chunk)
        while rest:
            if self._unfilled is None:
                raise ValueError("it goes on after its last tensor")
            count = min(len(rest), len(self._unfilled))
            self._unfilled[:count] = rest[:count]
            rest = rest[count:]
            self._unfilled = self._unfilled[count:] or next(self._buffers, None)

    def check_complete(self) -> None:
        if self._unfilled is not None:
            raise ValueError("it ends too early")
