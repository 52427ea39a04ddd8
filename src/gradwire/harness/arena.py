"""Slices all tensors of a run from one buffer, so that a sweep needs only its largest size."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

_ALIGNMENT = 64

# Short operations are timed in batches. The number of calls in a batch depends only on the size, so
# that every backend finds its tensors in the same level of the cache.
_BATCH_BYTES = 256 * 1024
_MAX_CALLS = 32


def batch_for(nbytes: int) -> int:
    """Returns how many operations of `nbytes` each are timed together as one sample."""
    return max(1, min(_BATCH_BYTES // nbytes, _MAX_CALLS))


def _offsets(counts: Sequence[int], width: int) -> list[int]:
    """Returns the element at which each tensor starts, aligned as in torch, and then the total."""
    unit = _ALIGNMENT // width
    return [0, *accumulate(count + -count % unit for count in counts)]


def arena_for(counts: Sequence[int], width: int) -> int:
    """Returns how many elements of `width` bytes a buffer needs for tensors of these `counts`."""
    return _offsets(counts, width)[-1]


def slice_arena(arena: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Returns aligned views of `arena` that do not overlap, one for each of the `counts`."""
    places = zip(_offsets(counts, arena.element_size()), counts, strict=False)
    return [arena[start : start + count] for start, count in places]
