"""Defines how a benchmark tells the reports what to show of its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from gradwire.render.charts import Chart, ChartInput
from gradwire.render.tables import Part, add_row, case_name, interval, new_table
from gradwire.results.ranking import Entry, name_of
from gradwire.results.schema import Finding, Result
from gradwire.results.sections import NCCL_LOG, Section, sections
from gradwire.results.settings import Settings, settings_of
from gradwire.units import format_seconds


@dataclass(frozen=True, kw_only=True)
class ReportSpec:
    """Holds the functions that turn one kind of section into tables, charts and findings."""

    # The `Section.kind` that it is for.
    kind: str
    # Returns what a terminal shows. The first line of the first part is the section's title.
    tables: Callable[[Result], list[Part]]
    # Takes a title, and all the sections that share their charts, from any file.
    charts: Callable[[str, ChartInput], Iterable[Chart]] = lambda title, group: ()
    # The start of that title, if it is not the benchmark's name.
    chart_title: str = ""
    findings: Callable[[Section], Iterable[Finding]] = lambda section: ()
    # Whether a row has the settings that these functions need. A file may hold anything.
    accepts: Callable[[Settings], object] = lambda settings: True


def _plain_table(result: Result) -> list[Part]:
    """Returns a table of times that suits the rows of any benchmark."""
    table = new_table(["benchmark", "case", "backend", "time", "95%\ninterval"], left=3)
    for row in result.measurements:
        cells = [f"{row.status}: {row.reason}", ""]
        if row.seconds:
            cells = [format_seconds(row.seconds.median), interval(Entry("", row.seconds, row))]
        name = f"{row.benchmark} (predicted)" if row.predicted else row.benchmark
        add_row(table, [name, case_name(row), name_of(row), *cells])
    return [Text("Other measurements\n"), table]


# For a benchmark that has no report of its own, such as one of a later release.
_PLAIN = ReportSpec(kind="other", tables=_plain_table)


def reported_sections(
    result: Result, reports: Sequence[ReportSpec]
) -> Iterator[tuple[Section, ReportSpec]]:
    """Yields each section of the result, with the one of `reports` that can show it."""
    by_kind = {report.kind: report for report in reports}
    for section in sections(result):
        report = by_kind.get(section.kind, _PLAIN)
        fits = all(report.accepts(settings_of(row)) for row in section.result.measurements)
        yield section, report if fits else _PLAIN
    if result.environment.get("nccl") and NCCL_LOG in by_kind:
        yield Section(NCCL_LOG, result), by_kind[NCCL_LOG]
