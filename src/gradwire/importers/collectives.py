"""Works out from nccl-tests' columns which collective ran, and on how many ranks.

The tests print algbw and busbw, whose ratio depends only on the collective and the rank count.
"""

from typing import NamedTuple

from gradwire.comm.algorithms.traffic import bus_factor

# How far busbw / algbw may be from its formula, beyond the rounding of the two figures.
_TOLERANCE = 0.002


class Clues(NamedTuple):
    """Holds what one printed row shows about the collective and the rank count."""

    algbw: float = 0
    busbw: float = 0
    # The most by which printing may have changed either of the two.
    rounding: float = 0.005
    # Whether the row names a reduction, such as `sum`.
    reduces: bool = True
    # Whether the collective has a root rank.
    rooted: bool = False
    # Whether the count is one rank's share of the size, and not all of it.
    divided: bool = False
    # All-to-all and send/receive cannot work in place, so they check only the other result.
    in_place_unchecked: bool = False

    @property
    def ratio_bounds(self) -> tuple[float, float] | None:
        """Returns the range that busbw / algbw can lie in, or None if it has too few digits."""
        if not (200 * self.rounding <= self.algbw < 1e9 and 0 < self.busbw < 1e9):
            return None
        low = (self.busbw - self.rounding) / (self.algbw + self.rounding)
        high = (self.busbw + self.rounding) / (self.algbw - self.rounding)
        return low * (1 - _TOLERANCE), high * (1 + _TOLERANCE)

    def fits(self, collective: str, ranks: int) -> bool:
        """Returns whether that collective on that many ranks could print this row's busbw."""
        bounds = self.ratio_bounds
        return not bounds or ranks == 1 or bounds[0] <= bus_factor(ranks, collective) <= bounds[1]

    def implied_ranks(self) -> int | None:
        """Returns the rank count that busbw / algbw points to, if the ratio depends on it."""
        if not self.ratio_bounds:
            return None
        ratio = self.busbw / self.algbw
        share = ratio / 2 if ratio > 1 else ratio
        if share == 1:
            return 2 if self.reduces and not self.rooted else None
        return round(1 / (1 - share)) if share < 1 else None


def guess_collective(clues: Clues, ranks: int) -> str:
    """Returns the collective that best explains a row of a log that does not name it."""
    if clues.rooted and clues.reduces:
        names = ["reduce"]
    elif clues.rooted:
        names = ["scatter"] if clues.divided else ["broadcast", "scatter"]
    elif clues.in_place_unchecked:
        names = ["alltoall"] if clues.divided else ["sendrecv", "alltoall"]
    elif clues.divided:
        names = ["reduce_scatter"] if clues.reduces else ["allgather"]
    elif clues.reduces:
        names = ["allreduce", "reduce_scatter", "sendrecv"]
    else:
        names = ["allgather", "sendrecv"]
    return next((name for name in names if clues.fits(name, ranks)), names[0])


def rows_disagree(rows: list[Clues]) -> bool:
    """Returns whether the rows cannot all be of one collective on one number of ranks."""
    ranges = [bounds for row in rows if (bounds := row.ratio_bounds)]
    return bool(ranges) and max(low for low, _ in ranges) > min(high for _, high in ranges)
