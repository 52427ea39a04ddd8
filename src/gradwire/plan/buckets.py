"""Which gradients travel together."""

from collections.abc import Sequence

# DistributedDataParallel's defaults. Naming a size, even 25 MiB, does away with the small one.
_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


def assign_buckets(tensor_bytes: Sequence[int], bucket_bytes: int | None) -> list[list[int]]:
    """Indices of the tensors in each bucket, in the order in which buckets are reduced.

    As in DDP once it has seen a backward pass: last layer first, no tensor is split, and a
    bucket closes once it holds at least its size. A size of 0 gives each tensor its own.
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
