"""Prints any result as tables and sentences."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from gradwire.render.findings import findings
from gradwire.render.spec import ReportSpec, reported_sections
from gradwire.render.tables import Part
from gradwire.results.schema import Result


def render_findings(result: Result, reports: Sequence[ReportSpec]) -> list[Part]:
    """Returns the findings as a list under a heading, or nothing if there are none."""
    items: list[Part] = [Text(f"- {finding}") for finding in findings(result, reports)]
    return [Text("\nFindings", style="bold"), *items] if items else []


def render(result: Result, reports: Sequence[ReportSpec]) -> list[Part]:
    """Returns each section's tables, and then the findings."""
    parts: list[Part] = []
    for section, report in reported_sections(result, reports):
        parts += [Text(), *report.tables(section.result)]
    return [*parts[1:], *render_findings(result, reports)]


def show(parts: list[Part], stderr: bool = False) -> None:
    """Prints the parts on standard output, or on standard error."""
    # A table is never squeezed to fit the terminal: a number cut short is another number.
    console = Console(highlight=False, width=10_000, stderr=stderr)
    for part in parts:
        console.print(part)
