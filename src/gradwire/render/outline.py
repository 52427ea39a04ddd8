"""What a page and its Markdown have in common: the terminal's parts, as plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.table import Table

from gradwire.render.findings import all_findings
from gradwire.render.ranks import render_ranks
from gradwire.render.spec import ReportSpec, reported_sections
from gradwire.render.tables import Part
from gradwire.results.environment import environment_of
from gradwire.results.schema import Result


class Sheet(NamedTuple):
    titles: list[str]
    # By column.
    numeric: list[bool]
    rows: list[list[str]]


@dataclass(frozen=True)
class Chapter:
    title: str
    # The file that it is from, where there are several.
    source: str
    blocks: list[str | Sheet]


@dataclass(frozen=True)
class Outline:
    files: list[str]
    # Each with its file, as above.
    findings: list[tuple[str, str]]
    chapters: list[Chapter]


def _blocks(parts: list[Part]) -> list[str | Sheet]:
    blocks: list[str | Sheet] = []
    for part in parts:
        if isinstance(part, Table):
            titles = [" ".join(str(column.header).split()) for column in part.columns]
            numeric = [column.justify == "right" for column in part.columns]
            cells = zip(*(map(str, column.cells) for column in part.columns), strict=True)
            blocks.append(Sheet(titles, numeric, [*map(list, cells)]))
        else:
            blocks += filter(None, map(str.strip, part.plain.split("\n")))
    return blocks


def _machine(result: Result) -> list[str | Sheet]:
    machine = environment_of(result)
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    started = machine.started and f"started {machine.started}"
    line = "; ".join(filter(None, [machine.processor, machine.system, versions, started]))
    return [*filter(None, [line]), *_blocks(render_ranks(result))]


def outline(results: dict[str, Result], reports: Sequence[ReportSpec]) -> Outline:
    """`results` are by the names of their files."""
    found = Outline([*results], [], [])
    for name, result in results.items():
        source = name if len(results) > 1 else ""
        found.findings.extend((source, str(each)) for each in all_findings(result, reports))
        for section, report in reported_sections(result, reports):
            title, *blocks = _blocks(report.tables(section.result))
            found.chapters.append(Chapter(str(title), source, blocks))
        if blocks := _machine(result):
            found.chapters.append(Chapter("The machine", source, blocks))
    return found
