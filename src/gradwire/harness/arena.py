"""All cases of a run cut their tensors from one arena, so a sweep costs only its largest size."""

from collections.abc import Sequence
from itertools import accumulate

from torch import Tensor

_ALIGNMENT = 64

# Short operations are timed in batches. A batch depends on the size alone, so that every
# backend finds its tensors in the same level of the cache.
_BATCH_BYTES = 256 * 1024
_MOST_CALLS = 32


def batch_for(nbytes: int) -> int:
    return max(1, min(_BATCH_BYTES // nbytes, _MOST_CALLS))


def _starts(counts: Sequence[int], width: int) -> list[int]:
    """Where each tensor starts, aligned as torch would, and then where all end."""
    unit = _ALIGNMENT // width
    return [0, *accumulate(count + -count % unit for count in counts)]


def arena_for(counts: Sequence[int], width: int) -> int:
    """The elements needed, each of `width` bytes."""
    return _starts(counts, width)[-1]


def carve(arena: Tensor, counts: Sequence[int]) -> list[Tensor]:
    places = zip(_starts(counts, arena.element_size()), counts, strict=False)
    return [arena[start : start + count] for start, count in places]
