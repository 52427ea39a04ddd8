"""Works out from nccl-tests' columns which collective ran, and on how many ranks.

The tests print algbw and busbw, whose ratio depends only on the collective and the rank count.
"""

from typing import NamedTuple

from gradwire.comm.algorithms.traffic import bus_factor

# How far busbw / algbw may be from its formula, beyond the rounding of the two figures.
_TOLERANCE = 0.002


class Clues(NamedTuple):
    """What one printed row shows about the run."""

    algbw: float = 0
    busbw: float = 0
    # The most by which printing may have changed either of the two.
    rounding: float = 0.005
    reduces: bool = True
    rooted: bool = False
    # Whether the count is one rank's share of the size, and not all of it.
    divided: bool = False
    # All-to-all and send/receive cannot work in place, so they check only the other result.
    in_place_unchecked: bool = False

    @property
    def ratios(self) -> tuple[float, float] | None:
        """The least and the most that busbw / algbw can be. None with too few digits to tell."""
        if not (200 * self.rounding <= self.algbw < 1e9 and 0 < self.busbw < 1e9):
            return None
        low = (self.busbw - self.rounding) / (self.algbw + self.rounding)
        high = (self.busbw + self.rounding) / (self.algbw - self.rounding)
        return low * (1 - _TOLERANCE), high * (1 + _TOLERANCE)

    def fits(self, collective: str, ranks: int) -> bool:
        """Whether that many ranks could have printed this row's busbw."""
        ratios = self.ratios
        return not ratios or ranks == 1 or ratios[0] <= bus_factor(ranks, collective) <= ratios[1]

    def implied_ranks(self) -> int | None:
        """The rank count that busbw / algbw points to, if the ratio depends on it."""
        if not self.ratios:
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


def disagree(rows: list[Clues]) -> bool:
    """Whether the rows cannot all be of one collective on one number of ranks."""
    ranges = [ratios for row in rows if (ratios := row.ratios)]
    return bool(ranges) and max(low for low, _ in ranges) > min(high for _, high in ranges)
