"""Converts the terminal's tables and sentences to plain text, for the HTML and Markdown reports."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.table import Table

from gradwire.render.findings import all_findings
from gradwire.render.ranks import render_ranks
from gradwire.render.spec import ReportSpec, reported_sections
from gradwire.render.tables import Part
from gradwire.results.environment import environment_of
from gradwire.results.schema import Result


class PlainTable(NamedTuple):
    """Holds a table as plain strings."""

    titles: list[str]
    # Whether each column holds numbers.
    numeric: list[bool]
    rows: list[list[str]]


class Chapter(NamedTuple):
    """Holds the paragraphs and tables under one heading of a report."""

    title: str
    # The name of its file, if the report has several.
    source: str
    blocks: list[str | PlainTable]


class Outline(NamedTuple):
    """Holds all of a report but its charts."""

    files: list[str]
    # Each finding's source, as in `Chapter`, and its text.
    findings: list[tuple[str, str]]
    chapters: list[Chapter]


def _plain_blocks(parts: list[Part]) -> list[str | PlainTable]:
    """Returns each of Rich's tables as a plain one, and each line of its texts as a paragraph."""
    blocks: list[str | PlainTable] = []
    for part in parts:
        if isinstance(part, Table):
            titles = [" ".join(str(column.header).split()) for column in part.columns]
            numeric = [column.justify == "right" for column in part.columns]
            cells = zip(*(map(str, column.cells) for column in part.columns), strict=True)
            blocks.append(PlainTable(titles, numeric, [*map(list, cells)]))
        else:
            blocks += filter(None, map(str.strip, part.plain.split("\n")))
    return blocks


def _machine_blocks(result: Result) -> list[str | PlainTable]:
    """Returns a line about the machine, and the table of its ranks."""
    machine = environment_of(result)
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    started = machine.started and f"started {machine.started}"
    line = "; ".join(filter(None, [machine.processor, machine.system, versions, started]))
    return [*filter(None, [line]), *_plain_blocks(render_ranks(result))]


def outline(results: dict[str, Result], reports: Sequence[ReportSpec]) -> Outline:
    """Returns the outline of `results`, which are keyed by file name."""
    found = Outline([*results], [], [])
    for name, result in results.items():
        source = name if len(results) > 1 else ""
        found.findings.extend((source, str(each)) for each in all_findings(result, reports))
        for section, report in reported_sections(result, reports):
            title, *blocks = _plain_blocks(report.tables(section.result))
            found.chapters.append(Chapter(str(title), source, blocks))
        if blocks := _machine_blocks(result):
            found.chapters.append(Chapter("The machine", source, blocks))
    return found
