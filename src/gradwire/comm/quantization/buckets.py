"""Cuts a bucket of tensors into blocks, reduces them quantised, and keeps their rounding errors.

No block spans two tensors, and a block's owner follows from its number in the whole model. So the
result does not depend on how tensors are grouped into buckets, which DDP changes after one step.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.comm.quantization.codec import dequantize, scales_of
from gradwire.comm.quantization.collectives import QuantizedCollectives, Stages, run_to_end
from gradwire.comm.wire import BLOCK

# A CPU works on this many blocks at a time, so that they stay in its cache, but on no fewer for
# each owner than make a message worth its fixed cost.
_SEGMENT_BLOCKS, _MESSAGE_BLOCKS = 2048, 512
# The number of a block that only fills a part up to the length of the others.
PADDING = -1


class Span(NamedTuple):
    """Describes consecutive elements of one tensor, by their count and first block's number."""

    length: int
    first_block: int


def blocks_in(length: int) -> int:
    return -(-length // BLOCK)


def spans_of(lengths: Sequence[int]) -> list[Span]:
    """Numbers the blocks of tensors of these lengths, one after another."""
    return [*map(Span, lengths, accumulate(map(blocks_in, lengths), initial=0))]


def _in_segments(spans: Iterable[Span], most_blocks: int) -> Iterator[list[Span]]:
    """Yields the spans in groups of `most_blocks` blocks, cutting them where needed."""
    segment: list[Span] = []
    room = most_blocks
    for length, first_block in spans:
        while length:
            taken = min(length, room * BLOCK)
            segment.append(Span(taken, first_block))
            length, first_block, room = length - taken, first_block + room, room - blocks_in(taken)
            if not room:
                yield segment
                segment, room = [], most_blocks
    if segment:
        yield segment


class ErrorBuffer:
    """Holds what this rank's rounding lost, for the parts that it is the proxy of."""

    def __init__(
        self, collectives: QuantizedCollectives, blocks: Tensor, device: torch.device
    ) -> None:
        """Takes the number of each block, in the shape (owners, blocks of a part)."""
        self._collectives, self.blocks = collectives, blocks[collectives.proxied]
        with torch.inference_mode(False):
            self.errors = torch.zeros(*self.blocks.shape, BLOCK, dtype=torch.float32, device=device)
            # Whether the last result held an infinity or a NaN.
            self.overflowed = torch.zeros((), dtype=torch.bool, device=device)


class _Segment(ErrorBuffer):
    """All-reduces consecutive spans of a bucket."""

    def __init__(
        self, collectives: QuantizedCollectives, spans: list[Span], device: torch.device
    ) -> None:
        self.lengths = [span.length for span in spans]
        # The lengths of each span and of the zeros after it. One more block of zeros comes last.
        self._padded_lengths = [n for length in self.lengths for n in (length, -length % BLOCK)]
        self._padded_lengths[-1] += BLOCK
        numbers = [first + index for length, first in spans for index in range(blocks_in(length))]
        owners = collectives.owners
        parts: list[list[int]] = [[] for _ in owners]
        for index, number in enumerate(numbers):
            parts[number % len(owners)].append(index)
        longest = max(map(len, parts))
        padded = [parts[owner] + [len(numbers)] * (longest - len(parts[owner])) for owner in owners]
        order = torch.tensor(padded, device="cpu")
        super().__init__(collectives, order.new_tensor([*numbers, PADDING])[order], device)
        self._shape = *order.shape, BLOCK
        self._to_parts = order.flatten().to(device)
        self._from_parts = order.flatten().argsort()[: len(numbers)].to(device)

    def _padded(self) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Returns fresh blocks, and views of them for each span and for its padding, in turn."""
        padded = self.errors.new_empty(sum(self._padded_lengths))
        return padded.view(-1, BLOCK), padded.split_with_sizes(self._padded_lengths)

    def _parts(self, pieces: Sequence[Tensor], divisor: int) -> Tensor:
        """Returns the pieces' blocks in float32, dealt into a part for each owner."""
        blocks, views = self._padded()
        torch._foreach_copy_(views[::2], [*pieces])
        torch._foreach_zero_(views[1::2])
        return blocks.index_select(0, self._to_parts).div_(divisor).view(self._shape)

    def all_reduce(self, flat: Tensor, divisor: int) -> Stages:
        collectives, pieces = self._collectives, flat.split_with_sizes(self.lengths)
        yield from collectives.reduce_scatter(self._parts(pieces, divisor), self.errors)
        parts = yield from collectives.all_gather(self.errors)
        encoded = parts.flatten(0, 1).index_select(0, self._from_parts)
        self.overflowed = scales_of(encoded).isnan().any()
        blocks, views = self._padded()
        dequantize(encoded, blocks[:-1], collectives.bits)
        torch._foreach_copy_(pieces, views[::2])


class QuantizedBucket:
    """All-reduces a flat floating-point tensor that holds `spans`, with error feedback."""

    def __init__(
        self, collectives: QuantizedCollectives, spans: Iterable[Span], device: torch.device
    ) -> None:
        most = max(_SEGMENT_BLOCKS, _MESSAGE_BLOCKS * len(collectives.owners))
        most *= 1 if device.type == "cpu" else 16  # on a GPU, launching kernels is what costs
        self.buffers = [_Segment(collectives, each, device) for each in _in_segments(spans, most)]
        self._lengths = [sum(each.lengths) for each in self.buffers]

    def stages(self, flat: Tensor, divisor: int) -> list[Stages]:
        """Returns the collectives that replace `flat` with its sum over the ranks / `divisor`."""
        pairs = zip(self.buffers, flat.detach().split_with_sizes(self._lengths), strict=True)
        return [segment.all_reduce(part, divisor) for segment, part in pairs]

    def all_reduce(self, flat: Tensor, divisor: int = 1) -> None:
        run_to_end(self.stages(flat, divisor))


class QuantizedShard(ErrorBuffer):
    """Reduce-scatters one row of `span.length` elements to each rank, with error feedback."""

    def __init__(self, collectives: QuantizedCollectives, span: Span, device: torch.device) -> None:
        """Numbers the blocks of all rows, from `span.first_block` on."""
        count = collectives.size * blocks_in(span.length)
        numbers = span.first_block + torch.arange(count, device="cpu").view(collectives.size, -1)
        super().__init__(collectives, numbers[collectives.owners], device)

    def _parts(self, rows: Sequence[Tensor]) -> Tensor:
        owners = self._collectives.owners
        parts = self.errors.new_empty(len(owners), *self.errors.shape[1:])
        for part, owner in zip(parts.flatten(1), owners, strict=True):
            part[: len(rows[owner])] = rows[owner]
            part[len(rows[owner]) :] = 0
        return parts.div_(len(owners))

    def average(self, mean: Tensor, rows: Sequence[Tensor]) -> Stages:
        """Writes the mean of every rank's `rows[r]` to rank r's `mean`."""
        yield from self._collectives.reduce_scatter(self._parts(rows), self.errors)
        mean.copy_(self.errors[0].flatten()[: len(mean)])
        self.errors[0].zero_()
