"""Defines a set of times, as sorted intervals that do not touch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Intervals:
    """Holds the times at which something was under way."""

    starts: Times
    ends: Times

    @staticmethod
    def of(starts: ArrayLike, ends: ArrayLike) -> "Intervals":
        """Returns the union of intervals that may overlap, and be in any order."""
        first, last = np.asarray(starts, dtype=float), np.asarray(ends, dtype=float)
        first, last = first[last > first], last[last > first]
        order = np.argsort(first, kind="stable")
        first, reach = first[order], np.maximum.accumulate(last[order])
        is_gap = first[1:] > reach[:-1]
        return Intervals(
            np.concatenate([first[:1], first[1:][is_gap]]),
            np.concatenate([reach[:-1][is_gap], reach[-1:]]),
        )

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.starts.tolist(), self.ends.tolist(), strict=True)

    def __len__(self) -> int:
        return len(self.starts)

    def __or__(self, other: "Intervals") -> "Intervals":
        return Intervals.of(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __invert__(self) -> "Intervals":
        return Intervals.of(np.r_[-np.inf, self.ends], np.r_[self.starts, np.inf])

    def __and__(self, other: "Intervals") -> "Intervals":
        return self - ~other

    def __sub__(self, other: "Intervals") -> "Intervals":
        return ~(~self | other)

    @property
    def length(self) -> float:
        return float((self.ends - self.starts).sum())

    def within(self, start: float, end: float) -> "Intervals":
        """Returns the part between two times."""
        first, last = self.ends.searchsorted(start, "right"), self.starts.searchsorted(end)
        last = last if end > start else first
        return Intervals(
            np.maximum(self.starts[first:last], start), np.minimum(self.ends[first:last], end)
        )

    def holds(self, time: float) -> bool:
        index = self.starts.searchsorted(time, "right") - 1
        return bool(index >= 0 and time <= self.ends[index])
