"""What to plot. Sections of one kind share their charts, whichever file they are from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradwire.benchmarks.doctor.report import link_rates
from gradwire.benchmarks.matmul.overhead import NEGLIGIBLE, by_shape, overheads
from gradwire.benchmarks.tune.choice import is_search_trial
from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.importers.line_rate import allowance
from gradwire.results.comparison import within_run
from gradwire.results.ranking import mean_parts, name_of
from gradwire.results.schema import LIMIT, Measurement, Result
from gradwire.results.sections import Section, sections
from gradwire.results.statistics import usable
from gradwire.results.throughput import is_compared_by_mean, mean_step
from gradwire.units import counted, format_size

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
Group = list[tuple[str, Section]]


def _time(row: Measurement, x: float = 0) -> Point:
    assert row.seconds
    if is_compared_by_mean(row):  # its interval is the median's
        return Point(x, mean_step(row))
    ends = (row.seconds.low, row.seconds.high) if usable(row.seconds) else ()
    return Point(x, row.seconds.median, *ends)


def _over(amount: float, time: Point) -> Point:
    """An amount over a time, whose interval turns round."""
    ends = (amount / time.high, amount / time.low) if time.low and time.high else ()
    return Point(time.x, amount / time.y, *ends)


def _label(source: str, row: Measurement, *more: object) -> str:
    run = row.settings.get("run")
    return ", ".join(map(str, filter(None, [name_of(row), *more, run and f"run {run}", source])))


def _by_size(group: Group, point: Callable[[Measurement], Point]) -> list[Series]:
    found: dict[tuple[str, str], list[Point]] = {}
    for source, section in group:
        types = {(row.settings.get("dtype"), row.settings.get("op")) for row in section.timed}
        twins = sum(each == source for each, _ in group) > 1
        for row in section.timed:
            kind = [row.settings.get("dtype"), row.settings.get("op")] * (len(types) > 1 or twins)
            ranks = counted(row.ranks, "rank") if twins else ""
            label = _label(source, row, row.settings.get("placement"), *kind, ranks)
            found.setdefault((label, row.backend), []).append(point(row))
    return [Series(*key, sorted(points, key=lambda p: p.x)) for key, points in found.items()]


def _sweeps(subject: str, group: Group) -> Iterator[Chart]:
    times = _by_size(group, lambda row: _time(row, row.bytes))
    sizes = {point.x for each in times for point in each.points}
    if len(sizes) == 1:
        ordered = sorted(times, key=lambda each: each.points[0].y)
        yield Bars(f"{subject}: time for {format_size(int(*sizes))}", ordered)
        return

    def rate(row: Measurement) -> Point:
        return _over(row.bytes * bus_factor(row.ranks, row.benchmark) / 1e9, _time(row, row.bytes))

    rates = _by_size(group, rate)
    for source, section in group:
        if section.kind == "imported" and (found := allowance(section)):
            ends = [Point(x, found.expected / 1e9) for x in (min(sizes), max(sizes))]
            link = Series(", ".join(filter(None, ["the link", source])), LIMIT, ends)
            rates += [link] * (link not in rates)
    name = "rate" if subject == "Transfer" else "busbw"
    yield Lines(f"{subject}: bandwidth against size", ("size", "bytes"), (name, "GB/s"), rates)
    yield Lines(f"{subject}: latency against size", ("size", "bytes"), ("time", "seconds"), times)


def _overhead(group: Group) -> Iterator[Chart]:
    by_weights: dict[tuple[int, int], list[Series]] = {}
    for source, section in group:
        for shape, batches in by_shape(section.timed).items():
            for each in overheads(batches).values():
                rows = [(one.batch, one.remote.measurement, one.local.measurement) for one in each]
                points = [Point(batch, *within_run(remote, local)) for batch, remote, local in rows]
                series = Series(_label(source, rows[0][1]), rows[0][1].backend, points)
                by_weights.setdefault(shape, []).append(series)
    for (features, hidden), found in by_weights.items():
        places = sorted({point.x for each in found for point in each.points})
        mark = Series(
            f"{NEGLIGIBLE:.0%} overhead", LIMIT, [Point(x, 1 + NEGLIGIBLE) for x in places]
        )
        title = f"Matmul of {features:,} x {hidden:,}: remote overhead against batch"
        yield Lines(title, ("batch", "count"), ("remote / local time", "ratio"), [*found, mark])


def _steps(subject: str, group: Group) -> Iterator[Chart]:
    rows = [
        (source, row)
        for source, section in group
        for row in sorted(section.timed, key=lambda row: _time(row).y)
        if row.ranks == max(each.ranks for each in section.timed) and not is_search_trial(row)
    ]
    bars = [Series(_label(source, row), row.backend, [_time(row)]) for source, row in rows]
    if bars:
        yield Bars(f"{subject}: time for a step", bars)
    if taken_apart := [(bar, row) for bar, (_, row) in zip(bars, rows, strict=True) if row.parts]:
        parts = [[*mean_parts(row).values()] for _, row in taken_apart]
        title = f"{subject}: a step's parts, as the mean over ranks"
        yield Bars(title, [bar for bar, _ in taken_apart], parts)


def _scaling(subject: str, group: Group) -> Iterator[Chart]:
    found: dict[tuple[str, str], list[Measurement]] = {}
    alone: dict[str, float] = {}
    for source, section in group:
        rows = sorted(section.timed, key=lambda row: row.ranks)
        none = next((row for row in rows if row.settings["strategy"] == "none"), None)
        for row in rows:
            label = _label(source, row, "predicted" * row.predicted)
            told = row.prediction and row.prediction.alone_seconds
            alone.setdefault(label, told or _time(none or row).y)
            if row.benchmark == "train" and row.settings["strategy"] != "single":
                found.setdefault((label, row.backend), []).append(row)
    series = []
    for key, rows in found.items():
        base = alone[key[0]]
        if len({row.ranks for row in rows}) > 1:
            series.append(Series(*key, [_over(base, _time(row, row.ranks)) for row in rows]))
    if series:
        places = sorted({point.x for each in series for point in each.points})
        series.append(Series("perfect", LIMIT, [Point(x, 1) for x in places]))
        yield Lines(
            f"{subject}: scaling",
            ("ranks", "count"),
            ("of the speed of the fewest ranks, unsynchronised", "share"),
            series,
        )


def charts(results: dict[str, Result]) -> Iterator[Chart]:
    groups: dict[tuple[str, str], Group] = {}
    for name, result in results.items():
        for section in sections(result):
            if section.timed:
                row = section.timed[0]
                kind = section.kind if section.kind != "imported" else "allreduce"
                subject = row.benchmark.replace("allreduce", "all-reduce").capitalize()
                if kind in ("train", "prediction", "tuning"):
                    subject = "Tuning" if kind == "tuning" else "Training"
                subject += f" of {row.settings['model']}" if "model" in row.settings else ""
                entry = name if len(results) > 1 else "", section
                groups.setdefault((kind, subject), []).append(entry)
    for (kind, subject), group in groups.items():
        if kind in ("allreduce", "transfer"):
            yield from _sweeps(subject, group)
        if kind == "matmul":
            yield from _overhead(group)
        if kind in ("train", "tuning"):
            yield from _steps(subject, group)
        if kind in ("train", "prediction"):
            yield from _scaling(subject, group)
        for source, section in group if kind == "links" else ():
            if rates := link_rates(section.result):
                yield Matrix(", ".join(filter(None, ["Host to host", source])), rates)
