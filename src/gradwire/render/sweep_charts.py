"""Charts bandwidth and latency against size, for measured and imported sweeps."""

from collections.abc import Callable, Iterator

from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.render.charts import Bars, ChartInput, Lines, Point, Series, series_label, time_point
from gradwire.results.link_allowance import allowance
from gradwire.results.schema import LIMIT, Measurement
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_size


def _series(group: ChartInput, point: Callable[[Measurement], Point]) -> list[Series]:
    """Returns a series for each backend and file, whose label has what else tells it apart."""
    found: dict[tuple[str, str], list[Point]] = {}
    for source, section in group:
        types = {(settings_of(row).dtype, settings_of(row).op) for row in section.timed}
        several = sum(each == source for each, _ in group) > 1
        for row in section.timed:
            kind = [settings_of(row).dtype, settings_of(row).op] * (len(types) > 1 or several)
            ranks = counted(row.ranks, "rank") if several else ""
            label = series_label(source, row, settings_of(row).placement, *kind, ranks)
            found.setdefault((label, row.backend), []).append(point(row))
    return [Series(*key, sorted(points, key=lambda p: p.x)) for key, points in found.items()]


def _bandwidth_point(row: Measurement) -> Point:
    gigabytes = row.bytes * bus_factor(row.ranks, row.benchmark) / 1e9
    return time_point(row, row.bytes).as_rate(gigabytes)


def sweep_charts(subject: str, group: ChartInput) -> Iterator[Bars | Lines]:
    """Yields line charts of bandwidth and of latency, or a bar chart if there is only one size."""
    times = _series(group, lambda row: time_point(row, row.bytes))
    sizes = {point.x for each in times for point in each.points}
    if len(sizes) == 1:
        ordered = sorted(times, key=lambda each: each.points[0].y)
        yield Bars(f"{subject}: time for {format_size(int(*sizes))}", ordered)
        return
    rates = _series(group, _bandwidth_point)
    for source, section in group:
        if section.kind == "imported" and (found := allowance(section)):
            ends = [Point(x, found.expected / 1e9) for x in (min(sizes), max(sizes))]
            link = Series(", ".join(filter(None, ["the link", source])), LIMIT, ends)
            rates += [link] * (link not in rates)
    name = "rate" if subject == "Transfer" else "busbw"
    yield Lines(f"{subject}: bandwidth against size", ("size", "bytes"), (name, "GB/s"), rates)
    yield Lines(f"{subject}: latency against size", ("size", "bytes"), ("time", "seconds"), times)
