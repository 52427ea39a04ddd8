"""Writes results as one file to keep or send: a page, Markdown or CSV."""

from collections.abc import Sequence
from pathlib import Path

from gradwire.render.csv import as_csv
from gradwire.render.html import as_html
from gradwire.render.markdown import as_markdown
from gradwire.render.spec import ReportSpec
from gradwire.results.schema import Result
from gradwire.system.files import write_whole


def write_report(results: dict[str, Result], reports: Sequence[ReportSpec], out: Path) -> None:
    """Writes `results`, which are keyed by file name, in the format that `out` ends in."""
    match out.suffix.lower():
        case ".csv":
            text = as_csv(results)
        case ".md":
            text = as_markdown(results, reports)
        case _:
            text = as_html(results, reports)
    write_whole(out, text.encode())
