"""Divides parameters into the shards of the parameter server, and among the ranks that own them.

A shard is reduced in one call, and gives every rank some pieces. Shards are listed last layer
first, the order in which a backward pass produces the gradients. A long run of one tensor is a
shard of its own, which needs no packing.
"""

from collections.abc import Sequence
from itertools import chain

from gradwire.training.buckets import Piece, assign_buckets, split_pieces

SHARD_BYTES = 10_000_000
# A shard takes two collectives, so at twice the size of DDP's buckets their number is the same.
PACKED_SHARD_BYTES = 50 * 2**20
# How many shards are in flight between hosts, so that the link is busy while a host sums another.
LANES = 4
# Below this, copying a tensor into a pack costs less than a call of its own.
_OWN_SHARD_BYTES = 256 * 1024

# A shard lists, for each rank, the pieces that this rank owns.
Shard = list[list[Piece]]


def length_of(pieces: Sequence[Piece]) -> int:
    """Returns the total number of elements in the pieces."""
    return sum(piece.stop - piece.start for piece in pieces)


def _cut_evenly(pieces: list[Piece], ranks: int) -> Shard:
    """Returns a shard in which the ranks own equal shares. The last ranks may get less."""
    each = -(-length_of(pieces) // ranks)
    return split_pieces(pieces, range(each, each * ranks + 1, each))


def split_shards(counts: dict[int, int], width: int, ranks: int, shard_bytes: int) -> list[Shard]:
    """Returns shards of about `shard_bytes`, in which tensors are split between the ranks.

    `counts` maps each tensor's index to its number of elements, in forward order. `width` is the
    size of an element in bytes.
    """
    max_elements = max(shard_bytes // width // ranks, 1) * ranks
    shards: list[Shard] = []
    pack: list[Piece] = []
    packed = 0
    for tensor, count in reversed(counts.items()):
        even = count - count % ranks if count * width >= _OWN_SHARD_BYTES else 0
        step = max(max_elements, _OWN_SHARD_BYTES // width // ranks * ranks)
        for start in range(0, even, step):
            shards.append(_cut_evenly([Piece(tensor, start, min(start + step, even))], ranks))
        pack += [Piece(tensor, even, count)] * (even < count)
        packed += count - even
        if packed >= max_elements:
            shards.append(_cut_evenly(pack, ranks))
            pack, packed = [], 0
    return shards + ([_cut_evenly(pack, ranks)] if pack else [])


def packed_shards(counts: dict[int, int], width: int, ranks: int, shard_bytes: int) -> list[Shard]:
    """Returns shards like `split_shards`, but each packs whole tensors, as DDP's buckets do.

    On a GPU, a copy into a pack costs less than one more collective.
    """
    tensors = [*counts]
    sizes = [count * width for count in counts.values()]
    buckets = assign_buckets(sizes, shard_bytes // 2)
    pairs = [[*chain(*buckets[at : at + 2])] for at in range(0, len(buckets), 2)]
    packs = [[Piece(tensors[i], 0, counts[tensors[i]]) for i in pair] for pair in pairs]
    return [_cut_evenly(pack, ranks) for pack in packs]


def whole_shards(counts: dict[int, int], width: int, ranks: int, shard_bytes: int) -> list[Shard]:
    """Returns shards like `split_shards`, but with each tensor owned whole by one rank."""
    loads, owners = [0] * ranks, {}
    for tensor in sorted(counts, key=counts.__getitem__, reverse=True):
        owners[tensor] = loads.index(min(loads))
        loads[owners[tensor]] += counts[tensor]
    shards: list[Shard] = []
    lengths: list[int] = []
    for tensor, count in reversed(counts.items()):
        # Every rank's part is padded to the longest, so a shard closes when the shortest is full.
        if not shards or min(lengths) * width * ranks >= max(shard_bytes, 1):
            shards.append([[] for _ in range(ranks)])
            lengths = [0] * ranks
        shards[-1][owners[tensor]].append(Piece(tensor, 0, count))
        lengths[owners[tensor]] += count
    return shards
