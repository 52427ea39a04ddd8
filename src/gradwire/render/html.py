"""Formats a report as one HTML file, which loads nothing and runs no script."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from gradwire.render.charts import Bars, Chart, ChartInput, Lines
from gradwire.render.outline import outline
from gradwire.render.spec import ReportSpec, reported_sections
from gradwire.results.schema import Result
from gradwire.results.settings import settings_of


def _charts(results: dict[str, Result], reports: Sequence[ReportSpec]) -> Iterator[Chart]:
    """Yields all charts. Sections of one kind share theirs, whichever file they are from."""
    groups: dict[tuple[Callable[[str, ChartInput], Iterable[Chart]], str], ChartInput] = {}
    for name, result in results.items():
        for section, report in reported_sections(result, reports):
            if timed := section.timed:
                benchmark = timed[0].benchmark.replace("allreduce", "all-reduce")
                title = report.chart_title or benchmark.capitalize()
                if model := settings_of(timed[0]).model:
                    title += f" of {model}"
                source = name if len(results) > 1 else ""
                groups.setdefault((report.charts, title), []).append((source, section))
    for (make_charts, title), group in groups.items():
        yield from make_charts(title, group)


def as_html(results: dict[str, Result], reports: Sequence[ReportSpec]) -> str:
    """Returns the page for `results`, which are keyed by file name."""
    # On import, matplotlib may log a message about its font cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from gradwire.render.svg import MOST_SERIES, draw

    figures = []
    for chart in _charts(results, reports):
        cut = isinstance(chart, Lines | Bars) and len(chart.series) > MOST_SERIES
        title = chart.title + f" (the first {MOST_SERIES}; the tables have all)" * cut
        figures.append((title, Markup(draw(chart))))  # matplotlib has escaped the names
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(outline=outline(results, reports), figures=figures)
