"""Formats a report in GitHub's Markdown."""

import re
from collections.abc import Sequence

from gradwire.render.outline import PlainTable, outline
from gradwire.render.spec import ReportSpec
from gradwire.results.schema import Result

# What could start markup, HTML, an entity, a mention, a link or a new cell.
_SPECIAL = re.compile(r"[\\`*_\[\]<>&|~#!$@]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)")


def _escape(text: str) -> str:
    """Returns `text` escaped, so that Markdown shows it as it is."""
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _SPECIAL.sub(lambda found: entities.get(found[0], "\\" + found[0]), text)


def _table(table: PlainTable) -> str:
    rule = ["---:" if numeric else "---" for numeric in table.numeric]
    lines = [[*map(_escape, table.titles)], rule, *([*map(_escape, row)] for row in table.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_markdown(results: dict[str, Result], reports: Sequence[ReportSpec]) -> str:
    """Returns the report of `results`, which are keyed by file name. It has no charts."""
    found = outline(results, reports)
    items = [f"- {_escape(': '.join(filter(None, each)))}" for each in found.findings]
    blocks = ["# Gradwire report", _escape(f"From {', '.join(found.files)}"), "## Findings"]
    blocks.append("\n".join(items) or "Nothing was found to be wrong.")
    for chapter in found.chapters:
        blocks.append(f"## {_escape(': '.join(filter(None, [chapter.source, chapter.title])))}")
        blocks += [_escape(b) if isinstance(b, str) else _table(b) for b in chapter.blocks]
    return "\n\n".join(blocks) + "\n"
