"""A chart as SVG, with its text kept as text."""

import io
import itertools
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from gradwire.render.charts import Bars, Chart, Lines, Matrix, Point, Series, Unit
from gradwire.results.schema import LIMIT, PARTS
from gradwire.units import figures, format_seconds, format_size, time_unit

MOST_SERIES = 20
# Okabe and Ito's palette, which colour-blind readers can tell apart, and then Tol's.
COLOURS = {
    "gradwire": "#0072b2", "gloo": "#d55e00", "nccl": "#009e73", "mpi": "#cc79a7",
    "tcp": "#e69f00", "ray": "#56b4e9", "grpc": "#332288", "tf-grpc": "#882255",
    "rccl": "#999933", "local": "#8a8a8a", LIMIT: "#222222",
}  # fmt: skip
_SPARE = ("#117733", "#aa4499", "#44aa99", "#661100")
# None of a backend's colours, so that a part is never taken for one.
_PART_COLOURS = ("#b5d99c", "#d4d9de", "#7a1f2b", "#f2d16b", "#6f7f8f")
_PART_NAMES = {"transfer": "exposed transfer", "waiting": "waiting for others"}
_MARKERS = "os^Dv<>Ph*"
_DASHES = ("-", ":", "-.")
_WIDTH = 5.2
_STYLE: Any = {
    "svg.fonttype": "none", "svg.hashsalt": "gradwire", "text.parse_math": False, "font.size": 9.5,
    "axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#888888",
    "grid.color": "#e6e6e6", "axes.axisbelow": True, "legend.frameon": False,
}  # fmt: skip
_TICKS: dict[Unit, Callable[[float], str]] = {
    "bytes": lambda x: format_size(round(x)),
    "seconds": lambda x: f"{x / time_unit(x)[1]:g} {time_unit(x)[0]}",
    "GB/s": lambda x: f"{x:g}",
    "count": lambda x: f"{x:,.0f}",
    "ratio": lambda x: f"{x:g}x",
    "share": lambda x: f"{x:.0%}",
}


def _colour(backend: str) -> str:
    return COLOURS.get(backend) or _SPARE[zlib.crc32(backend.encode()) % len(_SPARE)]


def _short(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}"


def _reach(points: list[Point]) -> list[list[float]]:
    return [
        [max(0, p.y - p.low) if p.low else 0 for p in points],
        [max(0, p.high - p.y) if p.high else 0 for p in points],
    ]


def _legend(figure: Figure, handles: list[Any], names: list[str]) -> None:
    longest = max(map(len, names))
    columns = 3 if longest <= 18 else 2 if longest <= 28 else 1
    figure.set_figheight(figure.get_figheight() + 0.21 * -(-len(names) // columns))
    # A label that starts with an underscore would be left out.
    labels = [" " + _short(name, 60) for name in names]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, handletextpad=0.3)


def _label(axis: Axis, name: str, unit: Unit) -> None:
    axis.set_label_text(f"{name}, {unit}" if unit == "GB/s" else name)
    axis.set_major_formatter(ticker.FuncFormatter(lambda x, _: _TICKS[unit](x)))
    axis.set_minor_locator(ticker.NullLocator())


def _lines(chart: Lines, figure: Figure, axes: Axes) -> None:
    uses: Counter[str] = Counter()
    limits = [each for each in chart.series if each.backend == LIMIT][: MOST_SERIES // 4]
    others = [each for each in chart.series if each.backend != LIMIT]
    shown, handles = others[: MOST_SERIES - len(limits)] + limits, []
    for each in shown:
        turn, is_limit = uses[each.backend], each.backend == LIMIT
        uses[each.backend] += 1
        handles.append(
            axes.errorbar(
                [point.x for point in each.points],
                [point.y for point in each.points],
                _reach(each.points),
                color=_colour(each.backend),
                linestyle="--" if is_limit and not turn else _DASHES[turn % len(_DASHES)],
                marker="" if is_limit else _MARKERS[turn % len(_MARKERS)],
                markersize=3.5,
                linewidth=1.4,
                elinewidth=0.8,
            )
        )
    axes.set_xscale("log", base=2)
    places = sorted({point.x for each in shown for point in each.points})
    axes.set_xticks(places[:: -(-len(places) // 5)])
    heights = [point.y for each in shown for point in each.points if point.y > 0] or [1]
    if chart.y[1] == "share" or max(heights) < 8 * min(heights):
        axes.set_ylim(0, 1.15 * max(heights))
    else:
        axes.set_yscale("log")
        axes.set_ylim(min(heights) / 1.5, max(heights) * 1.5)
        steps = (1, 2, 5) if max(heights) < 300 * min(heights) else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
    _label(axes.xaxis, *chart.x)
    _label(axes.yaxis, *chart.y)
    axes.grid()
    _legend(figure, handles, [each.name for each in shown])


def _plain_bars(bars: list[Series], scale: float, axes: Axes) -> None:
    points = [each.points[0] for each in bars]
    drawn = axes.barh(
        range(len(bars)),
        [point.y / scale for point in points],
        xerr=np.array(_reach(points)) / scale,
        color=[_colour(each.backend) for each in bars],
        height=0.62,
        error_kw={"elinewidth": 1, "capsize": 2},
    )
    axes.bar_label(drawn, [format_seconds(point.y) for point in points], padding=4)
    axes.margins(x=0.2)


def _bars(chart: Bars, figure: Figure, axes: Axes) -> None:
    limits = [each for each in chart.series if each.backend == LIMIT and not chart.parts]
    bars = [each for each in chart.series if each not in limits][:MOST_SERIES]
    figure.set_figheight(0.9 + 0.34 * max(len(bars), 2))
    unit, scale = time_unit(max(each.points[0].y for each in chart.series))
    if chart.parts:
        widths = np.array(chart.parts[:MOST_SERIES]).T / scale
        starts = widths.cumsum(axis=0) - widths
        handles: list[Any] = [
            axes.barh(range(len(bars)), width, 0.62, start, color=colour)
            for width, start, colour in zip(widths, starts, _PART_COLOURS, strict=True)
        ]
        _legend(figure, handles, [_PART_NAMES.get(part, part) for part in PARTS])
    elif bars:
        _plain_bars(bars, scale, axes)
    if limits := limits[: len(_DASHES) + 1]:
        handles = [
            axes.axvline(each.points[0].y / scale, color=_colour(LIMIT), linestyle=dash)
            for each, dash in zip(limits, ("--", *_DASHES), strict=False)
        ]
        _legend(figure, handles, [f"{e.name}: {format_seconds(e.points[0].y)}" for e in limits])
    axes.set_yticks(range(len(bars)), [_short(each.name, 36) for each in bars])
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set_xlabel(f"time, {unit}")
    axes.grid(axis="x")


def _matrix(chart: Matrix, figure: Figure, axes: Axes) -> None:
    names = [*dict.fromkeys(itertools.chain(*chart.rates))]
    unit, scale = (
        ("Gbit/s", 1e9 / 8) if max(chart.rates.values()) >= 1e9 / 8 else ("Mbit/s", 1e6 / 8)
    )
    grid = np.array([[chart.rates.get((a, b), np.nan) / scale for b in names] for a in names])
    figure.set_figheight(4)
    mesh = axes.pcolormesh(grid, cmap="cividis", vmin=0, rasterized=len(names) > 32)
    figure.colorbar(mesh, label=unit)
    for (row, column), rate in np.ndenumerate(grid) if len(names) <= 8 else ():
        if not np.isnan(rate):
            ink = "black" if rate > 0.6 * np.nanmax(grid) else "white"
            axes.text(column + 0.5, row + 0.5, figures(rate), ha="center", va="center", color=ink)
    shown = range(0, len(names), -(-len(names) // 16))
    ticks = [index + 0.5 for index in shown], [_short(names[index], 16) for index in shown]
    axes.set_xticks(*ticks, rotation=45, ha="right")
    axes.set_yticks(*ticks)
    axes.invert_yaxis()
    axes.set(xlabel="to", ylabel="from")


def draw(chart: Chart) -> str:
    text = io.StringIO()
    # The browser sets the text, so a glyph that matplotlib's own font lacks is no loss.
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()  # a user's own style must not turn on TeX
        matplotlib.rcParams.update(_STYLE)
        figure = Figure((_WIDTH, 3), layout="constrained")
        axes = figure.add_subplot()
        if isinstance(chart, Lines):
            _lines(chart, figure, axes)
        elif isinstance(chart, Bars):
            _bars(chart, figure, axes)
        else:
            _matrix(chart, figure, axes)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
