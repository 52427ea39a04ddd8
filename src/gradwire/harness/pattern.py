"""Test data whose sum is known exactly, in every type and in any order of adding.

Values depend on rank, position and sample, so a swapped chunk, a missing rank or a skipped
call gives another sum.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# A prime, so that no chunk's length is a multiple; small, so that it stays in the cache.
_PERIOD = 16381


def exact_up_to(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return min(round(2 / torch.finfo(dtype).eps), 2**40)
    return min(torch.iinfo(dtype).max, 2**40)


def _values(rank: int, ranks: int, dtype: torch.dtype) -> Tensor:
    top = exact_up_to(dtype)
    values = np.random.default_rng(rank).integers(1, max(top // ranks, 1) + 1, _PERIOD)
    # Where even a 1 from every rank would not fit, the ranks take turns.
    turns = -(-ranks // top)
    return torch.from_numpy(values * ((np.arange(_PERIOD) + rank) % turns == 0))


def _same(a: Tensor, b: Tensor) -> bool:
    """`b` is one row, and is compared with every row of `a`."""
    if not a.is_cpu:
        return bool((a == b).all())
    # Bits, through NumPy: several times faster than torch, and any NaN differs from a sum.
    words = getattr(torch, f"int{8 * a.element_size()}")
    rows, row = a.view(words).numpy(), b.view(words).numpy()
    return all((rows[at : at + 8] == row).all() for at in range(0, len(rows), 8))


class Pattern:
    """A long sequence of values, which can be written to tensors and looked for in them."""

    def __init__(self, period: Tensor) -> None:
        self._twice = period.repeat(2)

    @classmethod
    def of_ranks(
        cls,
        which: list[int],
        ranks: int,
        dtype: torch.dtype,
        device: torch.device,
        exact_in: torch.dtype | None = None,
    ) -> "Pattern":
        """The sum of the values of the ranks in `which`, out of `ranks`."""
        total = torch.zeros(_PERIOD, dtype=torch.int64)
        for rank, times in Counter(which).items():
            total += times * _values(rank, ranks, exact_in or dtype)
        return cls(total.to(device, dtype))

    @classmethod
    def of_noise(cls, which: list[int], dtype: torch.dtype, device: torch.device) -> "Pattern":
        """The sum in float64 of those ranks' standard normal values, each as `dtype` holds it."""
        draws = (np.random.default_rng(rank).standard_normal(_PERIOD) for rank in which)
        total = sum(torch.from_numpy(draw).to(dtype).double() for draw in draws)
        return cls(torch.as_tensor(total, device=device))

    def relative_error(self, tensors: list[Tensor], sample: int) -> float:
        error = size = 0.0
        for _, rows, row in self._pairs(tensors, sample):
            error += sum(float((some - row).square().sum()) for some in rows.split(8))
            size += len(rows) * float(row.square().sum())
        return math.sqrt(error / size)

    def inverted(self) -> "Pattern":
        period = self._twice[:_PERIOD]
        return Pattern(period.view(torch.uint8).bitwise_not().view(period.dtype))

    def row(self, sample: int, position: int) -> Tensor:
        """The values that repeat from `position` on."""
        return self._twice[(sample * 7919 + position) % _PERIOD :][:_PERIOD]

    def _pairs(self, tensors: list[Tensor], sample: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each tensor as rows, with the values that belong in every row."""
        position = 0
        for index, tensor in enumerate(tensors):
            row = self.row(sample, position)
            rest = len(tensor) % _PERIOD
            if whole := len(tensor) - rest:
                yield index, tensor[:whole].view(-1, _PERIOD), row
            if rest:
                yield index, tensor[whole:].view(1, rest), row[:rest]
            position += len(tensor)

    def fill(self, tensors: list[Tensor], sample: int) -> None:
        for _, rows, row in self._pairs(tensors, sample):
            rows.copy_(row)

    def validate(self, tensors: list[Tensor], sample: int) -> str | None:
        """The first value that differs, if any does."""
        for index, rows, row in self._pairs(tensors, sample):
            if not _same(rows, row):
                at = int((rows != row).view(-1).to(torch.uint8).argmax())
                element = rows.storage_offset() - tensors[index].storage_offset() + at
                return (
                    f"element {element} of tensor {index} is {rows.view(-1)[at].item()} "
                    f"and should be {row[at % len(row)].item()}"
                )
        return None
