"""Describes the tensors that a benchmark moves: a model's gradient buckets, or plain sizes."""

from dataclasses import dataclass, field
from typing import Any

from gradwire.errors import UsageError
from gradwire.models.replicas import check_trainable, is_synthetic
from gradwire.models.resolve import load_shapes
from gradwire.results.settings import Settings
from gradwire.training.buckets import Packing, Piece
from gradwire.training.shards import length_of
from gradwire.units import DTYPE_BYTES, parse_dtype


@dataclass(frozen=True)
class Workload:
    """Holds the dtype and the sizes of the tensors that a benchmark moves."""

    dtype: str
    # For each size measured, the elements of each call that makes up one operation.
    operations: list[tuple[int, ...]]
    # These go into the settings of each measurement.
    settings: Settings = field(default_factory=Settings)
    # These go into the result's `workload`.
    facts: dict[str, Any] = field(default_factory=dict)
    # For a model: the name and shape of each tensor, and the pieces that each bucket holds.
    tensors: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    buckets: list[list[Piece]] = field(default_factory=list)
    trainable: bool = False

    def bytes_of(self, operation: tuple[int, ...]) -> int:
        """Returns the bytes of all calls of one of the `operations`."""
        return sum(operation) * DTYPE_BYTES[self.dtype]


def sizes_workload(sizes: list[int], dtype: str | None) -> Workload:
    """Returns a workload with one tensor for each of the `sizes`, which are in bytes."""
    dtype = dtype or "float32"
    width = DTYPE_BYTES[dtype]
    for size in sizes:
        if size % width:
            raise UsageError(
                f"{size} bytes is not a whole number of {dtype} elements; "
                f"use {size + -size % width}"
            )
    return Workload(dtype, [(size // width,) for size in sizes])


def model_workload(model: str, dtype: str | None, packing: Packing, ranks: int = 1) -> Workload:
    """Returns a workload whose one operation is all of the model's gradient buckets."""
    shapes = load_shapes(model, ranks)
    dtype = dtype or parse_dtype(shapes.dtype or "float32")
    width = DTYPE_BYTES[dtype]
    tensors = [(name, shape) for name, shape in shapes.tensors.items() if all(shape)]
    counts = [count for count in shapes.counts if count]
    if (packing.packs or 0) > sum(counts):
        raise UsageError(f"{model} has only {sum(counts)} elements; repack it into fewer packs")
    buckets = packing.apply(counts, width)
    operation = tuple(map(length_of, buckets))
    facts = {
        "parameters": sum(counts),
        "tensors": len(counts),
        "bucket_bytes": [count * width for count in operation],
        "notes": list(shapes.notes),
    }
    settings = Settings(model=model, **packing.settings())
    return Workload(dtype, [operation], settings, facts, tensors, buckets, shapes.trainable)


def check_batch(model: str, batch: int | None) -> None:
    """Refuses `--batch-size` for a model that brings its own data."""
    if batch and not is_synthetic(model):
        raise UsageError(f"{model} has no synthetic batches; leave out --batch-size")


def training_workload(
    model: str, batch: int | None, ranks: int = 1, dtype: str | None = None
) -> Workload:
    """Returns the model's workload, after checking that it can be trained with this batch size."""
    workload = model_workload(model, dtype, Packing(), ranks)
    check_trainable(model, workload.trainable)
    check_batch(model, batch)
    return workload
