"""A report as one HTML file, which loads nothing and runs no script."""

import logging
from importlib import resources

import jinja2
from markupsafe import Markup

from gradwire.render.charts import Matrix, charts
from gradwire.render.outline import outline
from gradwire.results.schema import Result


def as_html(results: dict[str, Result]) -> str:
    # Loading it may talk of its font cache.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    from gradwire.render.svg import MOST_SERIES, draw

    figures = []
    for chart in charts(results):
        cut = not isinstance(chart, Matrix) and len(chart.series) > MOST_SERIES
        title = chart.title + f" (the first {MOST_SERIES}; the tables have all)" * cut
        figures.append((title, Markup(draw(chart))))  # matplotlib has escaped the names
    source = (resources.files(__package__) / "page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    return template.render(outline=outline(results), figures=figures)
