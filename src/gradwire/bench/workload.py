"""The tensors that an all-reduce benchmark sums: a model's buckets, or plain sizes."""

from dataclasses import dataclass, field
from typing import Any

from gradwire.errors import UsageError
from gradwire.models.resolve import load_shapes
from gradwire.plan.buckets import assign_buckets
from gradwire.units import DTYPE_BYTES, parse_dtype


@dataclass(frozen=True)
class Workload:
    dtype: str
    # For each size measured, the elements of each call that makes up one operation.
    operations: list[tuple[int, ...]]
    # Part of each measurement's identity.
    settings: dict[str, Any] = field(default_factory=dict)
    # For the result's `workload`.
    facts: dict[str, Any] = field(default_factory=dict)

    def bytes_of(self, operation: tuple[int, ...]) -> int:
        return sum(operation) * DTYPE_BYTES[self.dtype]


def sizes_workload(sizes: list[int], dtype: str | None) -> Workload:
    dtype = dtype or "float32"
    width = DTYPE_BYTES[dtype]
    for size in sizes:
        if size % width:
            raise UsageError(
                f"{size} bytes is not a whole number of {dtype} elements; "
                f"use {size + -size % width}"
            )
    return Workload(dtype, [(size // width,) for size in sizes])


def model_workload(model: str, dtype: str | None, bucket_bytes: int | None) -> Workload:
    shapes = load_shapes(model)
    dtype = dtype or parse_dtype(shapes.dtype or "float32")
    width = DTYPE_BYTES[dtype]
    counts = [count for count in shapes.counts if count]
    buckets = assign_buckets([count * width for count in counts], bucket_bytes)
    operation = tuple(sum(counts[index] for index in bucket) for bucket in buckets)
    facts = {
        "parameters": sum(counts),
        "tensors": len(counts),
        "bucket_bytes": [count * width for count in operation],
        "notes": list(shapes.notes),
    }
    return Workload(dtype, [operation], {"model": model, "bucket_bytes": bucket_bytes}, facts)
