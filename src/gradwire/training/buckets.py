"""Groups gradients into buckets, each of which is reduced in one call.

Buckets are listed in the order in which they are reduced. That is last layer first, the order in
which a backward pass produces the gradients.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# DistributedDataParallel's defaults. With any explicit size, even 25 MiB, no bucket is smaller.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


class Piece(NamedTuple):
    """Names the elements `start` to `stop` of the tensor with the index `tensor`."""

    tensor: int
    start: int
    stop: int


@dataclass(frozen=True)
class Packing:
    """Chooses how tensors are grouped: as DDP does, unless `packs` or `small_bytes` is given."""

    bucket_bytes: int | None = None
    packs: int | None = None
    small_bytes: int | None = None
    small_group: int = 10

    def settings(self) -> dict[str, Any]:
        """Returns the settings under which a result file records this packing."""
        if self.packs:
            return {"packs": self.packs}
        if self.small_bytes:
            return {"merge_bytes": self.small_bytes, "merge_count": self.small_group}
        return {} if self.bucket_bytes is None else {"bucket_bytes": self.bucket_bytes}

    def apply(self, counts: Sequence[int], width: int) -> list[list[Piece]]:
        """Returns the buckets for tensors of `counts` elements, each of `width` bytes."""
        if self.packs:
            return repack(counts, self.packs)
        sizes = [count * width for count in counts]
        if self.small_bytes:
            buckets = merge_small(sizes, self.small_bytes, self.small_group)
        else:
            buckets = assign_buckets(sizes, self.bucket_bytes)
        return [[Piece(index, 0, counts[index]) for index in bucket] for bucket in buckets]


def assign_buckets(tensor_bytes: Sequence[int], bucket_bytes: int | None) -> list[list[int]]:
    """Returns the tensor indices in each bucket, as DDP assigns them after its first backward pass.

    No tensor is split, and a bucket closes once it holds at least `bucket_bytes`. A size of 0 gives
    each tensor its own bucket.
    """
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


def merge_small(tensor_bytes: Sequence[int], max_bytes: int, max_count: int) -> list[list[int]]:
    """Returns buckets that merge up to `max_count` adjacent tensors of at most `max_bytes`."""
    buckets: list[list[int]] = []
    room = 0
    for index in reversed(range(len(tensor_bytes))):
        small = tensor_bytes[index] <= max_bytes
        if not (small and room):
            buckets.append([])
            room = max_count if small else 1
        buckets[-1].append(index)
        room -= 1
    return buckets


def split_pieces(pieces: Iterable[Piece], ends: Sequence[int]) -> list[list[Piece]]:
    """Lays the pieces end to end and cuts them into groups, which stop at the offsets `ends`."""
    groups: list[list[Piece]] = [[] for _ in ends]
    placed = 0
    for tensor, start, stop in pieces:
        while start < stop:
            group = bisect_right(ends, placed)
            taken = min(stop - start, ends[group] - placed)
            groups[group].append(Piece(tensor, start, start + taken))
            start, placed = start + taken, placed + taken
    return groups


def repack(counts: Sequence[int], packs: int) -> list[list[Piece]]:
    """Joins all tensors and cuts them into `packs` equal buckets, splitting tensors as needed."""
    pieces = [Piece(index, 0, count) for index, count in enumerate(counts)]
    total = sum(counts)
    return split_pieces(reversed(pieces), [total * (pack + 1) // packs for pack in range(packs)])
