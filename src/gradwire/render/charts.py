"""Describes charts as data, which svg.py then draws."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.results.statistics import usable
from gradwire.results.throughput import is_compared_by_mean, mean_step

Unit = Literal["bytes", "seconds", "GB/s", "count", "ratio", "share"]


class Point(NamedTuple):
    x: float
    y: float
    low: float | None = None
    high: float | None = None


class Series(NamedTuple):
    name: str
    # It picks the colour.
    backend: str
    points: list[Point]


@dataclass(frozen=True)
class Lines:
    title: str
    x: tuple[str, Unit]
    y: tuple[str, Unit]
    series: list[Series]


@dataclass(frozen=True)
class Bars:
    """Each series is one time. A limit is a line across the others."""

    title: str
    series: list[Series]
    # By series, the seconds of each of `PARTS`, if the bars are made of them.
    parts: list[list[float]] | None = None


@dataclass(frozen=True)
class Matrix:
    title: str
    # Bytes a second, by sender and receiver.
    rates: dict[tuple[str, str], float]


Chart = Lines | Bars | Matrix
# Each section, and the name of its file if there are several.
ChartInput = list[tuple[str, Section]]


def time_point(row: Measurement, x: float = 0) -> Point:
    assert row.seconds
    if is_compared_by_mean(row):  # its interval is the median's
        return Point(x, mean_step(row))
    ends = (row.seconds.low, row.seconds.high) if usable(row.seconds) else ()
    return Point(x, row.seconds.median, *ends)


def rate_point(amount: float, time: Point) -> Point:
    """An amount over a time, whose interval turns round."""
    ends = (amount / time.high, amount / time.low) if time.low and time.high else ()
    return Point(time.x, amount / time.y, *ends)


def series_label(source: str, row: Measurement, *more: object) -> str:
    run = settings_of(row).run
    return ", ".join(map(str, filter(None, [name_of(row), *more, run and f"run {run}", source])))
