"""Describes charts as data, which svg.py then draws."""

from typing import Literal, NamedTuple

from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.results.statistics import is_informative
from gradwire.results.throughput import is_compared_by_mean, mean_step

Unit = Literal["bytes", "seconds", "GB/s", "count", "step", "ratio", "share"]


class Point(NamedTuple):
    """Holds a point of a chart, and the interval of its `y` if that is known."""

    x: float
    y: float
    low: float | None = None
    high: float | None = None

    def as_rate(self, amount: float) -> "Point":
        """Returns the point of `amount` over this time. The interval's ends change places."""
        ends = (amount / self.high, amount / self.low) if self.low and self.high else ()
        return Point(self.x, amount / self.y, *ends)


class Series(NamedTuple):
    """Holds the points of one line, or the single point of one bar."""

    name: str
    # The backend decides the colour.
    backend: str
    points: list[Point]


class Lines(NamedTuple):
    """Describes a line chart. `x` and `y` are the title and the unit of each axis."""

    title: str
    x: tuple[str, Unit]
    y: tuple[str, Unit]
    series: list[Series]


class Bars(NamedTuple):
    """Describes a bar chart of times, with a bar for each series and a line for a limit."""

    title: str
    series: list[Series]
    # By series, the seconds of each of `PARTS`, or `JOB_PARTS`, if the bars are made of them.
    parts: list[list[float]] | None = None


class Matrix(NamedTuple):
    """Describes a heat map of the rates between hosts."""

    title: str
    # Bytes a second, by sender and receiver.
    rates: dict[tuple[str, str], float]


class HeatMap(NamedTuple):
    """Describes a map of seconds, with a row for each name and a column for each bin of steps."""

    title: str
    names: list[str]
    first_step: int
    steps_per_bin: int
    seconds: list[list[float]]


Chart = Lines | Bars | Matrix | HeatMap
# Sections that share their charts, each after its file's name if the report has several files.
ChartInput = list[tuple[str, Section]]


def time_point(row: Measurement, x: float = 0) -> Point:
    """Returns the row's time as a point at `x`, with its interval if that says anything."""
    assert row.seconds
    if is_compared_by_mean(row):  # the row's interval is of the median, so the mean has none
        return Point(x, mean_step(row))
    ends = (row.seconds.low, row.seconds.high) if is_informative(row.seconds) else ()
    return Point(x, row.seconds.median, *ends)


def series_label(source: str, row: Measurement, *more: object) -> str:
    """Returns the label of a row's series: its name, any `more` details, its run and its file."""
    run = settings_of(row).run
    return ", ".join(map(str, filter(None, [name_of(row), *more, run and f"run {run}", source])))
