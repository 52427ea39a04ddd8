"""Reads and writes checkpoints: safetensors files whose metadata holds the tree around the tensors.

Reading one runs no code. What a release wrote must load in every later one, so a file without
checksums is still read. Files are written and read in chunks, and are never whole in memory.
"""

import contextlib
import itertools
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.system.files import check_format
from gradwire.training.checkpoint.safetensors_file import (
    Entry,
    TensorReader,
    dtype_name,
    header_of,
    memory_of,
)

FORMAT = 1
PARTS = ("steps", "module", "versions", "outside", "optimizer", "scheduler", "ranks")
_KEY = "gradwire"
_CHECKSUM_KEY = "gradwire_crc32"
_FIX = "give an intact file that save_checkpoint wrote"
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": lambda pairs: Counter(dict(pairs))}


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Returns the tree of `value` as plain JSON, and adds the tensors in it to `tensors`.

    JSON has no tuples and only text for keys, so every container says what it is.
    """
    if isinstance(value, Tensor):
        if value.layout != torch.strided or dtype_name(value.dtype) is None:
            raise UsageError(
                f"a checkpoint cannot hold the tensor at {path} ({value.layout}, {value.dtype}); "
                "keep it as a dense tensor of a type that safetensors has"
            )
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        pairs = [
            [_flatten(key, path, tensors), _flatten(each, f"{path}.{key}".lstrip("."), tensors)]
            for key, each in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(each, f"{path}.{i}", tensors) for i, each in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UsageError(
        f"a checkpoint cannot hold the {type(value).__name__} at {path} without pickling it; "
        "keep state to tensors, numbers, text, lists and dicts"
    )


def _rebuild(node: Any, tensors: dict[str, Tensor]) -> Any:
    """Reverses `_flatten`, and removes each tensor that it uses from `tensors`."""
    if isinstance(node, list):
        return [_rebuild(each, tensors) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors.pop(content)
    items = _rebuild(content, tensors)
    return tuple(items) if kind == "tuple" else _MAPPINGS[kind](items)


def _checksum(entry: Entry, tensor: Tensor) -> int:
    """Returns the CRC-32 of a tensor's type, shape and bytes, as in `F32 2,4` and 32 bytes."""
    description = f"{entry.dtype} {','.join(map(str, entry.shape))}"
    return zlib.crc32(memory_of(tensor), zlib.crc32(description.encode()))


class Manifest(msgspec.Struct):
    """Describes the state of one `Writer`, for the file's header."""

    tree: str
    entries: list[Entry]
    checksums: dict[str, int]


class Writer:
    """Hands out the bytes of one rank's state. Its tensors must not change until all are read."""

    def __init__(self, state: dict[str, Any], path: str = "") -> None:
        """Takes a rank's `state`, and the `path` at which it stands in the checkpoint's tree."""
        tensors: dict[str, Tensor] = {}
        tree = json.dumps(_flatten(state, path, tensors))
        entries = [
            Entry(name, str(dtype_name(tensor.dtype)), [*tensor.shape])
            for name, tensor in tensors.items()
        ]
        entries.sort(key=lambda entry: -entry.itemsize)
        checksums = {entry.name: _checksum(entry, tensors[entry.name]) for entry in entries}
        self.manifest = Manifest(tree, entries, checksums)
        self._tensors = iter([tensors[entry.name] for entry in entries])
        self._unread = memoryview(b"")

    def read(self, count: int) -> bytes:
        """Returns the next `count` bytes of the tensors, in the order of the manifest."""
        chunk = bytearray()
        while len(chunk) < count:
            if not self._unread:
                self._unread = memoryview(b"")  # frees any copy of the last tensor first
                self._unread = memory_of(next(self._tensors))
            wanted = count - len(chunk)
            chunk += self._unread[:wanted]
            self._unread = self._unread[wanted:]
        return bytes(chunk)


def layout(manifests: list[Manifest]) -> tuple[bytes, list[tuple[int, int]]]:
    """Returns a file's header, and then which rank supplies how many bytes, in the file's order.

    Rank 0's manifest describes the whole tree, whose last item, `ranks`, so far lists only its own
    state. Each other manifest describes that rank's item in the list.
    """
    tree = json.loads(manifests[0].tree)
    for manifest in manifests[1:]:
        _, ranks = tree["dict"][-1]
        ranks.append(json.loads(manifest.tree))
    checksums = {name: crc for manifest in manifests for name, crc in manifest.checksums.items()}
    text = json.dumps({"format": FORMAT, "state": tree, "checksums": checksums})
    metadata = {_KEY: text, _CHECKSUM_KEY: str(zlib.crc32(text.encode()))}

    # The widest types come first, so that every tensor is aligned. Each rank's order is kept.
    owned = [(rank, entry) for rank, manifest in enumerate(manifests) for entry in manifest.entries]
    owned.sort(key=lambda pair: -pair[1].itemsize)
    runs = [
        (rank, sum(entry.nbytes for _, entry in run))
        for rank, run in itertools.groupby(owned, key=lambda pair: pair[0])
    ]
    return header_of([entry for _, entry in owned], metadata), runs


class Reader:
    """Reads a checkpoint from chunks. A damaged one raises a UsageError that has its `name`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._file = TensorReader()

    @contextlib.contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        """Turns any error in the block into a UsageError that calls the file damaged."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # a damaged header or tree raises all kinds
            message = f"{self._name} is damaged or no checkpoint ({error}); {_FIX}"
            raise UsageError(message) from None

    def add(self, chunk: bytes) -> None:
        with self._reporting_damage():
            self._file.add(chunk)

    def finish(self) -> dict[str, Any]:
        """Verifies the file and returns its state. Call it once, after the last chunk."""
        file = self._file
        with self._reporting_damage():
            file.check_complete()
            head = json.loads(file.metadata.get(_KEY, "{}"))
            check_format(head.get("format"), FORMAT, self._name, "checkpoint", _FIX)
            # Either sign is enough, so that damage to one cannot pass for an older file.
            if "checksums" in head or _CHECKSUM_KEY in file.metadata:
                self._verify(head)
            state = _rebuild(head["state"], file.tensors)
            return {key: state[key] for key in PARTS}

    def _verify(self, head: dict[str, Any]) -> None:
        """Raises a ValueError if the metadata or a tensor does not match its checksum."""
        file = self._file
        if file.metadata.get(_CHECKSUM_KEY) != str(zlib.crc32(file.metadata[_KEY].encode())):
            raise ValueError("its metadata does not match its checksum")
        for entry in file.entries:
            if head["checksums"].get(entry.name) != _checksum(entry, file.tensors[entry.name]):
                raise ValueError(f"the tensor {entry.name} does not match its checksum")
