"""Draws a chart as SVG, with its text kept as text. Lengths are in inches."""

import io
import itertools
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from gradwire.render.charts import Bars, Chart, HeatMap, Lines, Matrix, Point, Series, Unit
from gradwire.render.palette import PART_COLOURS, colours, line_styles
from gradwire.results.job import JOB_PARTS
from gradwire.results.schema import LIMIT
from gradwire.units import figures, format_seconds, format_size, time_unit

MOST_SERIES = 20
# A label of more characters loses its middle, so that a file cannot make a chart of any size.
_LONGEST_LABEL = 400
_PART_NAMES = {"transfer": "exposed transfer", "waiting": "waiting for others"}
_WIDTH, _LINE_HEIGHT = 5.2, 0.175
_STYLE: Any = {
    "svg.fonttype": "none", "svg.hashsalt": "gradwire", "text.parse_math": False, "font.size": 10,
    "axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#888888",
    "grid.color": "#e6e6e6", "axes.axisbelow": True, "lines.markersize": 4.5,
    "legend.frameon": False, "legend.handlelength": 2.6, "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    # This leaves room at the edges for a browser whose font is a little wider than matplotlib's.
    "figure.constrained_layout.w_pad": 0.08, "figure.constrained_layout.h_pad": 0.06,
}  # fmt: skip
_TICK_FORMATS: dict[Unit, Callable[[float], str]] = {
    "bytes": lambda x: format_size(round(x)),
    "seconds": lambda x: f"{x / time_unit(x)[1]:g} {time_unit(x)[0]}",
    "GB/s": lambda x: f"{x:g}",
    "count": lambda x: f"{x:,.0f}",
    "step": lambda x: f"{x:,.0f}",
    "ratio": lambda x: f"{x:g}x",
    "share": lambda x: f"{x:.0%}",
}


def _text_width(text: str) -> float:
    """Returns the width of the widest line of `text`."""
    measure = text_to_path.get_text_width_height_descent
    return max(measure(line, FontProperties(), False)[0] for line in text.split("\n")) / 72


def _wrap(label: str, width: float) -> str:
    """Breaks a label into lines that are at most `width` wide, at spaces where it has them."""
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[-_LONGEST_LABEL // 2 :]}"
    # textwrap counts characters, which differ in width, so the result has to be measured.
    wrapped, characters = label, len(label)
    while characters > 1 and (measured := _text_width(wrapped)) > width:
        characters = max(1, min(characters - 1, int(characters * 1.1 * width / measured)))
        wrapped = textwrap.fill(label, characters, break_on_hyphens=False)
    return wrapped


def _row_height(label: str) -> float:
    """Returns the height that a wrapped label needs, with a gap to the next one."""
    return _LINE_HEIGHT * (label.count("\n") + 1) + 0.14


def _whiskers(points: list[Point]) -> list[list[float]]:
    """Returns how far each point's interval reaches below it, and how far above."""
    return [
        [max(0, p.y - p.low) if p.low else 0 for p in points],
        [max(0, p.high - p.y) if p.high else 0 for p in points],
    ]


def _shown_series(series: list[Series]) -> list[Series]:
    """Returns at most `MOST_SERIES` of the series, with the limits last and some room for them."""
    measured = [entry for entry in series if entry.backend != LIMIT]
    limits = [entry for entry in series if entry.backend == LIMIT]
    limits = limits[: max(MOST_SERIES // 4, MOST_SERIES - len(measured))]
    return measured[: MOST_SERIES - len(limits)] + limits


def _add_legend(figure: Figure, handles: list[Any], names: list[str]) -> None:
    """Puts a legend under the axes, and makes the figure taller by its height."""
    room, handle_width = _WIDTH - 0.2, 0.6
    labels = [_wrap(name, room - handle_width) for name in names]
    columns = int(room / (max(map(_text_width, labels)) + handle_width)) or 1
    # The labels are set afterwards, since matplotlib before 3.10 drops one that starts with `_`.
    legend = figure.legend(handles, [""] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def _label_axis(axis: Axis, name: str, unit: Unit, length: float) -> None:
    """Gives an axis a title of at most `length`, and writes its ticks in `unit`."""
    axis.set_label_text(_wrap(f"{name}, {unit}" if unit == "GB/s" else name, length))
    axis.set_major_formatter(ticker.FuncFormatter(lambda x, _: _TICK_FORMATS[unit](x)))
    axis.set_minor_locator(ticker.NullLocator())


def _spaced_ticks(values: list[float], unit: Unit) -> list[float]:
    """Returns those of the sorted values whose labels have room on a logarithmic axis."""
    # This is the share of the axis that one label takes up.
    gap = 0.19 if unit == "bytes" else 0.16
    ticks = values[:1]
    for value in values[1:]:
        if value / ticks[-1] >= (values[-1] / values[0]) ** gap:
            ticks.append(value)
    return ticks


def _draw_lines(chart: Lines, figure: Figure, axes: Axes) -> None:
    shown, handles = _shown_series(chart.series), []
    for series, style in zip(shown, line_styles(shown), strict=True):
        xs, ys = [point.x for point in series.points], [point.y for point in series.points]
        axes.errorbar(xs, ys, _whiskers(series.points), fmt="none", color=style["color"], lw=0.8)
        handles += axes.plot(xs, ys, **style, markevery=1 + len(xs) // 40)
    points = [point for series in shown for point in series.points]
    if chart.x[1] == "step":
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    else:
        axes.set_xscale("log", base=2)
        axes.set_xticks(_spaced_ticks(sorted({p.x for p in points if p.x > 0}), chart.x[1]))
    heights = [point.y for point in points if point.y > 0] or [1]
    # The axis takes in the whiskers, unless one is so long that it would flatten the lines.
    ends = heights + [end for point in points for end in (point.low, point.high) if end]
    bottom, top = max(min(ends), min(heights) / 2), min(max(ends), max(heights) * 2)
    if chart.y[1] == "share" or max(heights) < 8 * min(heights):
        axes.set_ylim(0, 1.1 * top)
    else:
        axes.set_yscale("log")
        axes.set_ylim(bottom / 1.3, top * 1.3)
        steps = (1, 2, 5) if max(heights) < 300 * min(heights) else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=steps))
    _label_axis(axes.xaxis, *chart.x, length=3.5)
    _label_axis(axes.yaxis, *chart.y, length=2.4)
    axes.grid()
    _add_legend(figure, handles, [series.name for series in shown])


def _draw_bars(chart: Bars, figure: Figure, axes: Axes) -> None:
    shown = chart.series[:MOST_SERIES] if chart.parts else _shown_series(chart.series)
    bars = [series for series in shown if chart.parts or series.backend != LIMIT]
    labels = [_wrap(series.name, 2.1) for series in bars]
    # The y axis is in inches, so that each bar's row is as tall as its own label needs.
    heights = np.array([_row_height(label) for label in labels])
    rows, thickness = heights.cumsum() - heights / 2, 0.2
    figure.set_figheight(0.7 + heights.sum())
    axes.set_yticks(rows, labels)
    unit, scale = time_unit(max(series.points[0].y for series in shown))
    handles: list[Any] = []
    if chart.parts:
        widths = np.array(chart.parts[:MOST_SERIES]).T / scale
        starts = widths.cumsum(axis=0) - widths
        for width, start, colour in zip(widths, starts, PART_COLOURS, strict=False):
            handles.append(axes.barh(rows, width, thickness, start, color=colour))
        _add_legend(
            figure, handles, [_PART_NAMES.get(part, part) for part in JOB_PARTS[: len(handles)]]
        )
    elif bars:
        points = [series.points[0] for series in bars]
        axes.barh(
            rows,
            [point.y / scale for point in points],
            thickness,
            xerr=np.array(_whiskers(points)) / scale,
            color=colours(shown)[: len(bars)],
            error_kw={"elinewidth": 1, "capsize": 2.5},
        )
        # The times stand in a column of their own, where no limit's line can cross them.
        column = axes.secondary_yaxis("right")
        column.set_yticks(rows, [format_seconds(point.y) for point in points])
        column.tick_params(length=0)
        column.spines[:].set_visible(False)
    if limits := shown[len(bars) :]:
        for limit, style in zip(limits, line_styles(shown)[len(bars) :], strict=True):
            handles.append(axes.axvline(limit.points[0].y / scale, **style))
        names = [f"{limit.name}: {format_seconds(limit.points[0].y)}" for limit in limits]
        _add_legend(figure, handles, names)
    axes.set(xlim=(0, None), ylim=(heights.sum() or 1, 0), xlabel=f"time, {unit}")
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x")


def _draw_matrix(chart: Matrix, figure: Figure, axes: Axes) -> None:
    # Sorting by length first puts node9 before node10.
    hosts = sorted({*itertools.chain(*chart.rates)}, key=lambda host: (len(host), host))
    unit, scale = (
        ("Gbit/s", 1e9 / 8) if max(chart.rates.values()) >= 1e9 / 8 else ("Mbit/s", 1e6 / 8)
    )
    grid = np.array([[chart.rates.get((a, b), np.nan) / scale for b in hosts] for a in hosts])
    mesh = axes.pcolormesh(grid, cmap="cividis", vmin=0, rasterized=len(hosts) > 32)
    if len(hosts) <= 8:
        cell: Any = {"ha": "center", "va": "center", "size": 10 if len(hosts) <= 6 else 8}
        for (row, column), rate in np.ndenumerate(grid):
            if not np.isnan(rate):
                ink = "black" if rate > 0.6 * np.nanmax(grid) else "white"
                axes.text(column + 0.5, row + 0.5, figures(rate), color=ink, **cell)
    labelled = range(0, len(hosts), -(-len(hosts) // (16 if len(hosts) < 100 else 8)))
    rows = columns = [_wrap(hosts[index], 1.5) for index in labelled]
    # Where the names do not fit side by side, the columns refer to the rows by number.
    if numbered := max(map(_text_width, columns)) > 3.4 / (len(columns) + 1):
        rows = [_wrap(f"{hosts[index]} ({index + 1})", 1.5) for index in labelled]
        columns = [str(index + 1) for index in labelled]
    ticks = [index + 0.5 for index in labelled]
    axes.set_xticks(ticks, columns, size=10 if len(columns) <= 12 else 8)
    axes.set_yticks(ticks, rows)
    axes.invert_yaxis()
    axes.set(xlabel="to (numbered as the rows are)" if numbered else "to", ylabel="from")
    height = max(2.2, len(rows) * max(map(_row_height, rows)))
    figure.set_figheight(1.4 + height)
    figure.colorbar(mesh, label=unit, location="bottom", fraction=0.15 / height, pad=0.1 / height)


def _draw_heat_map(chart: HeatMap, figure: Figure, axes: Axes) -> None:
    grid = np.array(chart.seconds)
    unit, scale = time_unit(float(grid.max()))
    steps = chart.first_step + chart.steps_per_bin * np.arange(grid.shape[1] + 1.0) - 0.5
    rows = np.arange(len(grid) + 1)
    mesh = axes.pcolormesh(steps, rows, grid / scale, cmap="cividis", vmin=0, rasterized=True)
    labelled = range(0, len(grid), -(-len(grid) // 16))
    axes.set_yticks([row + 0.5 for row in labelled], [chart.names[row] for row in labelled])
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    _label_axis(axes.xaxis, "step", "step", length=3.5)
    figure.set_figheight(1.6 + 0.22 * max(len(labelled), 4))
    figure.colorbar(mesh, label=f"lateness, {unit}", location="bottom", aspect=40)


def draw(chart: Chart) -> str:
    """Returns the chart as an `<svg>` element that can stand in an HTML page."""
    text = io.StringIO()
    # The browser sets the text, so a glyph that matplotlib's own font lacks is no loss.
    with matplotlib.rc_context(), warnings.catch_warnings(action="ignore"):
        matplotlib.rcdefaults()  # a user's own style must not turn on TeX
        matplotlib.rcParams.update(_STYLE)
        figure = Figure((_WIDTH, 3.1), layout="constrained")
        axes = figure.add_subplot()
        if isinstance(chart, Lines):
            _draw_lines(chart, figure, axes)
        elif isinstance(chart, Bars):
            _draw_bars(chart, figure, axes)
        elif isinstance(chart, HeatMap):
            _draw_heat_map(chart, figure, axes)
        else:
            _draw_matrix(chart, figure, axes)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]
