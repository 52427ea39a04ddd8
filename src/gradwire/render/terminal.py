"""Any result as tables and sentences."""

from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from gradwire.benchmarks.allreduce.report import render_allreduce
from gradwire.benchmarks.doctor.report import render_links
from gradwire.benchmarks.matmul.report import render_matmul
from gradwire.benchmarks.train.report import render_train
from gradwire.benchmarks.transfer.report import render_transfer
from gradwire.benchmarks.tune.report import render_tuning
from gradwire.importers.report import render_imported
from gradwire.predict.report import render_prediction
from gradwire.render.findings import findings
from gradwire.render.tables import Part, add_row, case_of, interval, new_table
from gradwire.results.ranking import Entry, name_of
from gradwire.results.schema import Result
from gradwire.results.sections import Section, sections
from gradwire.units import format_seconds


def _render_plainly(result: Result) -> list[Part]:
    """For a benchmark that has no table of its own, such as one of a later release."""
    table = new_table(["benchmark", "case", "backend", "time", "95%\ninterval"], left=3)
    for row in result.measurements:
        cells = [f"{row.status}: {row.reason}", ""]
        if row.seconds:
            cells = [format_seconds(row.seconds.median), interval(Entry("", row.seconds, row))]
        name = row.benchmark + " (predicted)" * row.predicted
        add_row(table, [name, case_of(row), name_of(row), *cells])
    return [Text("Other measurements\n"), table]


_RENDERERS: dict[str, Callable[[Result], list[Part]]] = {
    "allreduce": render_allreduce,
    "transfer": render_transfer,
    "matmul": render_matmul,
    "train": render_train,
    "links": render_links,
    "imported": render_imported,
    "prediction": render_prediction,
    "tuning": render_tuning,
}


def render_section(section: Section) -> list[Part]:
    """The first part is a heading, whose first line is the title."""
    return _RENDERERS.get(section.kind, _render_plainly)(section.result)


def render_findings(result: Result) -> list[Part]:
    found: list[Part] = [Text(f"- {each}") for each in findings(result)]
    return [Text("\nFindings", style="bold"), *found] if found else []


def render(result: Result) -> list[Part]:
    parts = [part for section in sections(result) for part in (Text(), *render_section(section))]
    return [*parts[1:], *render_findings(result)]


def show(parts: list[Part]) -> None:
    # A table is never squeezed to fit the terminal: a number cut short is another number.
    console = Console(highlight=False, width=10_000)
    for part in parts:
        console.print(part)
