"""Makes test data whose sum is known exactly, in every dtype and in any order of adding.

Values depend on rank, position and sample, so a swapped chunk, a missing rank or a skipped call
gives another sum.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# A prime, so that no chunk's length is a multiple of it, and small enough to stay in the cache.
_PERIOD = 16381


def exact_up_to(dtype: torch.dtype) -> int:
    """Returns a bound, at most 2**40, up to which `dtype` holds every whole number exactly."""
    if dtype.is_floating_point:
        return min(round(2 / torch.finfo(dtype).eps), 2**40)
    return min(torch.iinfo(dtype).max, 2**40)


def _values_of_rank(rank: int, ranks: int, dtype: torch.dtype) -> Tensor:
    """Returns one period of a rank's values, so small that the sum over `ranks` is exact."""
    top = exact_up_to(dtype)
    values = np.random.default_rng(rank).integers(1, max(top // ranks, 1) + 1, _PERIOD)
    # Where even a 1 from every rank would not fit, the ranks take turns.
    turns = -(-ranks // top)
    return torch.from_numpy(values * ((np.arange(_PERIOD) + rank) % turns == 0))


def _all_rows_equal(a: Tensor, b: Tensor) -> bool:
    """Returns whether every row of `a` equals the single row `b`."""
    if not a.is_cpu:
        return bool((a == b).all())
    # NumPy compares the bits several times faster than torch, and any NaN differs from a true sum.
    words = getattr(torch, f"int{8 * a.element_size()}")
    rows, row = a.view(words).numpy(), b.view(words).numpy()
    return all((rows[at : at + 8] == row).all() for at in range(0, len(rows), 8))


class Pattern:
    """Holds a repeating sequence of values, with which it fills tensors and checks them."""

    def __init__(self, period: Tensor) -> None:
        self._two_periods = period.repeat(2)

    @classmethod
    def of_ranks(
        cls,
        which: list[int],
        ranks: int,
        dtype: torch.dtype,
        device: torch.device,
        exact_in: torch.dtype | None = None,
    ) -> "Pattern":
        """Returns the sum of the values of the ranks in `which`, in a job of `ranks` ranks.

        `exact_in` is a narrower dtype, such as the wire's, in which the sum must also be exact.
        """
        total = torch.zeros(_PERIOD, dtype=torch.int64)
        for rank, times in Counter(which).items():
            total += times * _values_of_rank(rank, ranks, exact_in or dtype)
        return cls(total.to(device, dtype))

    @classmethod
    def of_signs(
        cls, which: list[int], bits: int, dtype: torch.dtype, device: torch.device
    ) -> "Pattern":
        """Returns the sum of the values of the ranks in `which`, which quantising leaves exact.

        All ranks have the same signs, and each a magnitude that the largest code divides.
        """
        signs = torch.from_numpy(np.random.default_rng(0).integers(-1, 2, _PERIOD))
        magnitude = (2 ** (bits - 1) - 1) * sum(rank % 7 + 1 for rank in which)
        return cls((signs * magnitude).to(device, dtype))

    @classmethod
    def of_noise(cls, which: list[int], dtype: torch.dtype, device: torch.device) -> "Pattern":
        """Returns the sum in float64 of standard normal values from the ranks in `which`.

        Each value is first rounded to `dtype`.
        """
        draws = (np.random.default_rng(rank).standard_normal(_PERIOD) for rank in which)
        total = sum(torch.from_numpy(draw).to(dtype).double() for draw in draws)
        return cls(torch.as_tensor(total, device=device))

    def relative_error(self, tensors: list[Tensor], sample: int) -> float:
        """Returns the norm of the tensors' difference from the pattern, over the pattern's norm."""
        error = size = 0.0
        for _, rows, row in self._as_rows(tensors, sample):
            error += sum(float((some - row).square().sum()) for some in rows.split(8))
            size += len(rows) * float(row.square().sum())
        return math.sqrt(error / size)

    def inverted(self) -> "Pattern":
        """Returns the pattern with every bit inverted, which is what the limit's kernels make."""
        period = self._two_periods[:_PERIOD]
        return Pattern(period.view(torch.uint8).bitwise_not().view(period.dtype))

    def row(self, sample: int, position: int) -> Tensor:
        """Returns one period of a sample's values, starting at the element `position`."""
        return self._two_periods[(sample * 7919 + position) % _PERIOD :][:_PERIOD]

    def _as_rows(self, tensors: list[Tensor], sample: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yields each tensor's index, a view of it as rows, and the values that every row has."""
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
        """Writes the values of the sample with this number into the tensors."""
        for _, rows, row in self._as_rows(tensors, sample):
            rows.copy_(row)

    def validate(self, tensors: list[Tensor], sample: int) -> str | None:
        """Describes the first element that differs from the pattern, or returns None."""
        for index, rows, row in self._as_rows(tensors, sample):
            if not _all_rows_equal(rows, row):
                at = int((rows != row).view(-1).to(torch.uint8).argmax())
                element = rows.storage_offset() - tensors[index].storage_offset() + at
                return (
                    f"element {element} of tensor {index} is {rows.view(-1)[at].item()} "
                    f"and should be {row[at % len(row)].item()}"
                )
        return None
