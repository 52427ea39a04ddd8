"""One shard of `ps` on one rank: where its gradients arrive, and where its weights leave from.

Every call into torch costs a small model's step about half a percent, so all views that can be
are made beforehand.
"""

import torch
from torch import Tensor

from gradwire.comm.tensors import flat_view
from gradwire.training.buckets import Piece
from gradwire.training.shards import Shard, length_of
from gradwire.training.tensors import laid_out_like


def _slots(row: Tensor, pieces: list[Piece]) -> list[Tensor]:
    lengths = [piece.stop - piece.start for piece in pieces]
    return [*row[: sum(lengths)].split_with_sizes(lengths)] if pieces else []


def _runs(shard: Shard, length: int) -> list[tuple[Piece, int]]:
    """Each piece and its place in a pack with rows of `length`. One cut by a row's end is whole."""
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
    """A long run of one tensor travels from where it lies."""

    def __init__(self, shard: Shard, rank: int, homes: list[Tensor]) -> None:
        self.own, self._homes = shard[rank], homes
        self._pieces = [piece for pieces in shard for piece in pieces]
        self.tensors = {piece.tensor for piece in self._pieces}
        self.mean = homes[min(self.tensors)].new_zeros(max(map(length_of, shard)))
        self.means = _slots(self.mean, self.own)
        self.find_weights()

    def find_weights(self) -> None:
        """Makes the views of the weights. It is called again when one of `homes` is replaced."""
        self._weights = [*map(self._weights_of, self._pieces)]

    def _weights_of(self, piece: Piece) -> Tensor:
        return flat_view(self._homes[piece.tensor])[piece.start : piece.stop]

    def _part(self, piece: Piece, gradient: Tensor | None) -> Tensor:
        """Flat, in the order that the parameter has in memory."""
        home, length = self._homes[piece.tensor], piece.stop - piece.start
        if gradient is None:
            return home.new_zeros(length)
        if gradient.stride() != home.stride():
            gradient = torch.empty_like(home).copy_(gradient)
        return gradient.as_strided((length,), (1,), gradient.storage_offset() + piece.start)

    def gradient_rows(self, gradients: dict[int, Tensor | None]) -> list[Tensor]:
        """What this rank has for each rank to sum."""
        return [self._part(piece, gradients[piece.tensor]) for piece in self._pieces]

    def weight_rows(self) -> list[Tensor]:
        """With this rank's new weights in its own."""
        return self._weights

    def take_weights(self) -> None:
        """Once all rows have been gathered."""


class PackedShardBuffers(ShardBuffers):
    """Short tensors are copied to and from a pack, which has a row for each rank."""

    def __init__(self, shard: Shard, rank: int, homes: list[Tensor]) -> None:
        length = max(map(length_of, shard))
        self._runs = _runs(shard, length)
        self._whole = [p.stop - p.start == homes[p.tensor].numel() for p, _ in self._runs]
        super().__init__(shard, rank, homes)
        pack = self.mean.new_zeros(len(shard) * length)
        self._rows = [*pack.view(len(shard), -1)]
        self._own_slots = _slots(self._rows[rank], self.own)
        self._slots = []
        for (piece, place), whole in zip(self._runs, self._whole, strict=True):
            slot = pack[place : place + piece.stop - piece.start]
            self._slots.append(laid_out_like(slot, homes[piece.tensor]) if whole else slot)

    def find_weights(self) -> None:
        self._own_weights = [*map(self._weights_of, self.own)]
        self._weights = [
            self._homes[piece.tensor] if whole else self._weights_of(piece)
            for (piece, _), whole in zip(self._runs, self._whole, strict=True)
        ]

    def gradient_rows(self, gradients: dict[int, Tensor | None]) -> list[Tensor]:
        parts = []
        for (piece, _), whole, slot in zip(self._runs, self._whole, self._slots, strict=True):
            gradient = gradients[piece.tensor]
            if gradient is None:
                parts.append(torch.zeros_like(slot))
            else:
                parts.append(gradient if whole else self._part(piece, gradient))
        torch._foreach_copy_(self._slots, parts)
        return self._rows

    def weight_rows(self) -> list[Tensor]:
        if self.own:
            torch._foreach_copy_(self._own_slots, self._own_weights)
        return self._rows

    def take_weights(self) -> None:
        torch._foreach_copy_(self._weights, self._slots)


def shard_buffers_for(shard: Shard, rank: int, homes: list[Tensor]) -> ShardBuffers:
    length = max(map(length_of, shard))
    even = all(len(pieces) == 1 and length_of(pieces) == length for pieces in shard)
    return (ShardBuffers if even else PackedShardBuffers)(shard, rank, homes)
