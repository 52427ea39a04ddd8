"""Holds one rank's buffers for a shard: where its gradients arrive, and its weights are sent from.

Every call into torch costs a small model's step about half a percent, so views are made beforehand
wherever possible.
"""

import torch
from torch import Tensor

from gradwire.comm.tensors import flat_view
from gradwire.training.buckets import Piece
from gradwire.training.shards import Shard, length_of
from gradwire.training.tensors import view_like


def _slots(row: Tensor, pieces: list[Piece]) -> list[Tensor]:
    """Returns consecutive views of `row`, one for each piece."""
    lengths = [piece.stop - piece.start for piece in pieces]
    return [*row[: sum(lengths)].split_with_sizes(lengths)] if pieces else []


def _runs(shard: Shard, length: int) -> list[tuple[Piece, int]]:
    """Returns each piece with its offset in a pack that has rows of `length` elements.

    Two pieces of a tensor that continue from one row into the next are merged.
    """
    runs: list[tuple[Piece, int]] = []
    end = None
    for rank, pieces in enumerate(shard):
        place = rank * length
        for piece in pieces:
            if end == (piece.tensor, piece.start, place):
                runs[-1] = runs[-1][0]._replace(stop=piece.stop), runs[-1][1]
            else:
                runs.append((piece, place))
            place += piece.stop - piece.start
            end = piece.tensor, piece.stop, place
    return runs


class ShardBuffers:
    """Sends a shard of one large tensor without packing it.

    `detached` has all parameters, detached. `owned` pairs each of this rank's pieces with the part
    of `mean` that receives its mean gradient.
    """

    def __init__(self, shard: Shard, rank: int, detached: list[Tensor]) -> None:
        self._own_pieces, self._detached = shard[rank], detached
        self._pieces = [piece for pieces in shard for piece in pieces]
        self.tensors = {piece.tensor for piece in self._pieces}
        self.mean = detached[min(self.tensors)].new_zeros(max(map(length_of, shard)))
        self.owned = [*zip(self._own_pieces, _slots(self.mean, self._own_pieces), strict=True)]
        self.refresh_views()

    def refresh_views(self) -> None:
        """Makes the views of the weights. Call it again when a tensor in `detached` is replaced."""
        self._weights = [*map(self._weights_of, self._pieces)]

    def _weights_of(self, piece: Piece) -> Tensor:
        return flat_view(self._detached[piece.tensor])[piece.start : piece.stop]

    def _flat_gradient(self, piece: Piece, gradient: Tensor | None) -> Tensor:
        """Returns a flat piece of a gradient in the parameter's memory order, or zeros for None."""
        weights, length = self._detached[piece.tensor], piece.stop - piece.start
        if gradient is None:
            return weights.new_zeros(length)
        if gradient.stride() != weights.stride():
            gradient = torch.empty_like(weights).copy_(gradient)
        return gradient.as_strided((length,), (1,), gradient.storage_offset() + piece.start)

    def gradient_rows(self, gradients: dict[int, Tensor | None]) -> list[Tensor]:
        """Returns, for each rank, the part of this rank's gradients that it has to sum."""
        return [self._flat_gradient(piece, gradients[piece.tensor]) for piece in self._pieces]

    def weight_rows(self) -> list[Tensor]:
        """Returns the rows to all-gather. This rank's row holds its updated weights."""
        return self._weights

    def unpack_weights(self) -> None:
        """Copies the gathered rows into the parameters. Unpacked rows are there already."""


class PackedShardBuffers(ShardBuffers):
    """Copies short tensors to and from a pack, which has a row for each rank."""

    def __init__(self, shard: Shard, rank: int, detached: list[Tensor]) -> None:
        length = max(map(length_of, shard))
        self._runs = _runs(shard, length)
        self._whole = [p.stop - p.start == detached[p.tensor].numel() for p, _ in self._runs]
        super().__init__(shard, rank, detached)
        pack = self.mean.new_zeros(len(shard) * length)
        self._rows = [*pack.view(len(shard), -1)]
        self._own_slots = _slots(self._rows[rank], self._own_pieces)
        self._slots = []
        for (piece, place), whole in zip(self._runs, self._whole, strict=True):
            slot = pack[place : place + piece.stop - piece.start]
            self._slots.append(view_like(slot, detached[piece.tensor]) if whole else slot)

    def refresh_views(self) -> None:
        self._own_weights = [*map(self._weights_of, self._own_pieces)]
        self._weights = [
            self._detached[piece.tensor] if whole else self._weights_of(piece)
            for (piece, _), whole in zip(self._runs, self._whole, strict=True)
        ]

    def gradient_rows(self, gradients: dict[int, Tensor | None]) -> list[Tensor]:
        parts = []
        for (piece, _), whole, slot in zip(self._runs, self._whole, self._slots, strict=True):
            gradient = gradients[piece.tensor]
            if gradient is None:
                parts.append(torch.zeros_like(slot))
            else:
                parts.append(gradient if whole else self._flat_gradient(piece, gradient))
        torch._foreach_copy_(self._slots, parts)
        return self._rows

    def weight_rows(self) -> list[Tensor]:
        if self._own_pieces:
            torch._foreach_copy_(self._own_slots, self._own_weights)
        return self._rows

    def unpack_weights(self) -> None:
        torch._foreach_copy_(self._weights, self._slots)


def shard_buffers_for(shard: Shard, rank: int, detached: list[Tensor]) -> ShardBuffers:
    """Returns unpacked buffers if all ranks own one piece of the same length, else packed ones."""
    length = max(map(length_of, shard))
    even = all(len(pieces) == 1 and length_of(pieces) == length for pieces in shard)
    return (ShardBuffers if even else PackedShardBuffers)(shard, rank, detached)
