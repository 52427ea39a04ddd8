"""A report in GitHub's Markdown."""

import re
from collections.abc import Sequence

from gradwire.render.outline import Sheet, outline
from gradwire.render.spec import ReportSpec
from gradwire.results.schema import Result

# What could start markup, HTML, an entity, a mention, a link or a new cell.
_SPECIAL = re.compile(r"[\\`*_\[\]<>&|~#!$@]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= |$)")


def _text(text: str) -> str:
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
    return _SPECIAL.sub(lambda found: entities.get(found[0], "\\" + found[0]), text)


def _table(sheet: Sheet) -> str:
    rule = ["---:" if numeric else "---" for numeric in sheet.numeric]
    lines = [[*map(_text, sheet.titles)], rule, *([*map(_text, row)] for row in sheet.rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_markdown(results: dict[str, Result], reports: Sequence[ReportSpec]) -> str:
    found = outline(results, reports)
    items = [f"- {_text(': '.join(filter(None, each)))}" for each in found.findings]
    blocks = ["# Gradwire report", _text(f"From {', '.join(found.files)}"), "## Findings"]
    blocks.append("\n".join(items) or "Nothing was found to be wrong.")
    for chapter in found.chapters:
        blocks.append(f"## {_text(': '.join(filter(None, [chapter.source, chapter.title])))}")
        blocks += [_table(b) if isinstance(b, Sheet) else _text(b) for b in chapter.blocks]
    return "\n\n".join(blocks) + "\n"
