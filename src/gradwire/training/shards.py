"""Which rank serves which elements under `ps`, and which travel together.

A shard gives every rank some pieces. Shards are listed last layer first, as a backward pass makes
them. A long run of one tensor is a shard of its own, which needs no packing.
"""

from collections.abc import Sequence

from gradwire.training.buckets import Piece

SHARD_BYTES = 10_000_000
# Shards under way at once between hosts, so that the link stays busy during the work inside them.
LANES = 4
# Below this, copying a tensor into a pack costs less than a call of its own.
_OWN_SHARD_BYTES = 256 * 1024

# Each rank's pieces.
Shard = list[list[Piece]]


def length_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def _cut_evenly(pieces: list[Piece], ranks: int) -> Shard:
    each = -(-length_of(pieces) // ranks)
    shard: Shard = [[] for _ in range(ranks)]
    placed = 0
    for tensor, start, stop in pieces:
        while start < stop:
            taken = min(stop - start, each - placed % each)
            shard[placed // each].append(Piece(tensor, start, start + taken))
            start, placed = start + taken, placed + taken
    return shard


def split_shards(counts: dict[int, int], width: int, ranks: int, shard_bytes: int) -> list[Shard]:
    """`counts` has the elements of each tensor, by its number, in forward order."""
    most = max(shard_bytes // width // ranks, 1) * ranks
    shards: list[Shard] = []
    pack: list[Piece] = []
    packed = 0
    for tensor, count in reversed(counts.items()):
        even = count - count % ranks if count * width >= _OWN_SHARD_BYTES else 0
        step = max(most, _OWN_SHARD_BYTES // width // ranks * ranks)
        for start in range(0, even, step):
            shards.append(_cut_evenly([Piece(tensor, start, min(start + step, even))], ranks))
        pack += [Piece(tensor, even, count)] * (even < count)
        packed += count - even
        if packed >= most:
            shards.append(_cut_evenly(pack, ranks))
            pack, packed = [], 0
    return shards + ([_cut_evenly(pack, ranks)] if pack else [])


def whole_shards(counts: dict[int, int], width: int, ranks: int, shard_bytes: int) -> list[Shard]:
    """The same, for an optimizer that needs its tensors whole."""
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
