"""Which gradients travel together. Buckets are listed in the order in which they are reduced:
last layer first, as a backward pass makes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.comm.algorithms.steps import cut

# DistributedDataParallel's defaults. Naming a size, even 25 MiB, does away with the small one.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


class Piece(NamedTuple):
    """Some elements of one tensor."""

    tensor: int
    start: int
    stop: int


@dataclass(frozen=True)
class Packing:
    """DDP's buckets, unless `packs` or `small_bytes` is given."""

    bucket_bytes: int | None = None
    packs: int | None = None
    small_bytes: int | None = None
    small_group: int = 10

    def settings(self) -> dict[str, Any]:
        if self.packs:
            return {"packs": self.packs}
        if self.small_bytes:
            return {"merge_bytes": self.small_bytes, "merge_count": self.small_group}
        return {} if self.bucket_bytes is None else {"bucket_bytes": self.bucket_bytes}

    def apply(self, counts: Sequence[int], width: int) -> list[list[Piece]]:
        if self.packs:
            return repack(counts, self.packs)
        sizes = [count * width for count in counts]
        if self.small_bytes:
            buckets = merge_small(sizes, self.small_bytes, self.small_group)
        else:
            buckets = assign_buckets(sizes, self.bucket_bytes)
        return [[Piece(index, 0, counts[index]) for index in bucket] for bucket in buckets]


def assign_buckets(tensor_bytes: Sequence[int], bucket_bytes: int | None) -> list[list[int]]:
    """As DDP once it has seen a backward pass: no tensor is split, and a bucket closes once it
    holds at least its size. A size of 0 gives each tensor its own."""
    buckets: list[list[int]] = []
    room = 0
    for index in reversed(range(len(tensor_bytes))):
        if room <= 0:
            default = _BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES
            room = default if bucket_bytes is None else bucket_bytes
            buckets.append([])
        buckets[-1].append(index)
        room -= tensor_bytes[index]
    return buckets


def merge_small(tensor_bytes: Sequence[int], most_bytes: int, most: int) -> list[list[int]]:
    """Neighbours of at most `most_bytes` each share a bucket, at most `most` to one."""
    buckets: list[list[int]] = []
    room = 0
    for index in reversed(range(len(tensor_bytes))):
        small = tensor_bytes[index] <= most_bytes
        if not (small and room):
            buckets.append([])
            room = most if small else 1
        buckets[-1].append(index)
        room -= 1
    return buckets


def repack(counts: Sequence[int], packs: int) -> list[list[Piece]]:
    """Everything joined and cut into equal packs, through tensors where need be."""
    total, index, used = sum(counts), len(counts) - 1, 0
    buckets = []
    for pack in range(packs):
        start, stop = cut(total, packs, pack)
        bucket, room = [], stop - start
        while room:
            taken = min(room, counts[index] - used)
            bucket.append(Piece(index, used, used + taken))
            room, used = room - taken, used + taken
            if used == counts[index]:
                index, used = index - 1, 0
        buckets.append(bucket)
    return buckets
