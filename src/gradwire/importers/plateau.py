"""Finds the bandwidth at which an imported sweep levels off, or why it does not."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of

# A rate has levelled off if doubling the size adds less than this.
_FLAT_GAIN = 1.1
# A rate has fallen if it is below this share of a smaller size's.
_FALLEN_SHARE = 0.8
# Below this size, a rate may level off for a while and rise again with the next protocol. In a
# call that takes this long, latency plays no part.
_LEAST_BYTES, _LONG_SECONDS = 2**20, 0.1
# A single size cannot show a trend, but from this size on a small cluster's latency is negligible.
_LARGE_BYTES = 256 * 2**20
# GPUs copy 16 bytes at a time where they can, and RDMA prefers whole pages.
VECTOR_BYTES, _PAGE_BYTES = 16, 4096


def busbw(row: Measurement) -> float:
    """Returns the row's busbw, in bytes a second."""
    assert row.seconds
    return row.bytes / row.seconds.median * bus_factor(row.ranks, row.benchmark)


def dtype_and_op(row: Measurement) -> str:
    """Returns the row's type and operation, as in `float32 sum`."""
    settings = settings_of(row)
    return f"{settings.dtype} {settings.op}".strip()


class Point(NamedTuple):
    """Holds a size in bytes, and its busbw in bytes a second."""

    size: int
    rate: float


class SlowSize(NamedTuple):
    """Holds a size with its busbw, and the busbw that the sizes around it reach."""

    size: int
    rate: float
    usual: float


@dataclass(frozen=True)
class Plateau:
    """Describes the bandwidth at the large end of a sweep, and whether it has levelled off."""

    # The median busbw of the sizes from `smallest` to `largest`, in bytes a second.
    rate: float
    smallest: int
    largest: int
    reached: bool
    # The best size, if the largest is much slower. There is then no plateau.
    peak: Point | None
    # The sizes that were left out because they are not aligned, and slower than those that are.
    unaligned: list[SlowSize]
    # The sizes that were left out because both a smaller and a larger size are much faster.
    dips: list[SlowSize]


def _slow_unaligned(rates: dict[int, float]) -> list[SlowSize]:
    """Returns the sizes that are much slower than an aligned size next to them.

    Many healthy sizes are not whole pages, so such a size is compared only with one that is
    within 1% of it.
    """
    found = {}
    for alignment, reach in ((VECTOR_BYTES, 2), (_PAGE_BYTES, 1.01)):
        aligned = sorted(size for size in rates if size % alignment == 0)
        for size, rate in rates.items():
            # A size that is a little larger will do too: its latency counts for about as much.
            place = bisect_right(aligned, size * 1.01)
            if size % alignment and size >= _LEAST_BYTES and place:
                neighbour = aligned[place - 1]
                if size <= reach * neighbour and rate < _FALLEN_SHARE * rates[neighbour]:
                    found[size] = SlowSize(size, rate, rates[neighbour])
    return sorted(found.values())


def _dips(rates: dict[int, float]) -> list[SlowSize]:
    """Returns the sizes that are much slower than both a smaller and a larger size."""
    sizes = sorted(size for size in rates if size >= _LEAST_BYTES)
    best_below = accumulate((rates[size] for size in sizes), max)
    best_above = reversed([*accumulate((rates[size] for size in reversed(sizes)), max)])
    around = zip(sizes, map(min, best_below, best_above), strict=True)
    return [
        SlowSize(size, rates[size], usual)
        for size, usual in around
        if rates[size] < _FALLEN_SHARE * usual
    ]


def plateau(section: Section) -> Plateau | None:
    """Returns the bandwidth of a run's largest sizes, whichever size the sweep starts at.

    Of several types and operations, the first one is used. Returns None if the run's times say
    nothing about bandwidth.
    """
    rows = [row for row in section.timed if settings_of(row).clock != "cpu"]
    if not rows or rows[0].ranks == 1:
        return None
    kind, rates = dtype_and_op(rows[0]), dict[int, float]()
    for row in rows:
        if dtype_and_op(row) == kind:
            rates[row.bytes] = max(busbw(row), rates.get(row.bytes, 0))
    unaligned = _slow_unaligned(rates)
    for point in unaligned:
        del rates[point.size]
    dips = _dips(rates)
    for point in dips:
        del rates[point.size]
    largest = max(rates)
    best = max(
        (size for size in rates if size >= min(_LEAST_BYTES, largest)), key=rates.__getitem__
    )
    if rates[largest] < _FALLEN_SHARE * rates[best]:
        peak = Point(best, rates[best])
        return Plateau(rates[largest], largest, largest, False, peak, unaligned, dips)
    before = max((size for size in rates if 2 * size <= largest), default=None)
    flat = rates[largest] < _FLAT_GAIN * rates[before] if before else largest >= _LARGE_BYTES
    seconds = largest * bus_factor(rows[0].ranks, rows[0].benchmark) / rates[largest]
    reached = largest >= _LEAST_BYTES and (flat or seconds >= _LONG_SECONDS)
    top = [size for size in rates if size >= (largest / 2 if reached and flat else largest)]
    rate = median(rates[size] for size in top)
    return Plateau(rate, min(top), largest, reached, None, unaligned, dips)
