"""Builds the main table of a benchmark: groups of rows, each with its fastest case first."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from rich.table import Table
from rich.text import Text

from gradwire.render.tables import interval, new_table, style_of
from gradwire.results.ranking import Entry, Ranking, name_of
from gradwire.results.schema import LOCAL, Measurement
from gradwire.results.throughput import compared_seconds
from gradwire.units import format_seconds

Key = TypeVar("Key", bound=Hashable)
# One row of a table, by the title of each column.
Cells = dict[str, str]


def rankings_by(rows: list[Measurement], key: Callable[[Measurement], Key]) -> dict[Key, Ranking]:
    """Returns one ranking of the timed rows for each value of `key`, in order of appearance."""
    found: dict[Key, Ranking] = {}
    for row in rows:
        if row.status == "ok" and row.seconds:
            ranking = found.setdefault(key(row), Ranking(row.bytes, "", [], None))
            ranking.entries.append(Entry(name_of(row), row.seconds, row))
    for ranking in found.values():
        ranking.entries.sort(key=lambda entry: compared_seconds(entry.measurement))
    return found


def time_cells(entry: Entry) -> Cells:
    """Returns the backend's name, its median time, and that time's interval."""
    time = format_seconds(entry.seconds.median)
    return {"backend": entry.name, "time": time, "95%\ninterval": interval(entry)}


def ranking_table(
    title: str, groups: Iterable[tuple[str, Ranking]], cells: Callable[[Entry, Ranking], Cells]
) -> Table:
    """Returns a table with a section for each ranking, and a row of `cells` for each entry.

    The first column has each group's label under `title`, and is left out if `title` is empty.
    In a section, the cases that do not communicate come first and the hardware limit comes last.
    """
    rows = []
    for label, ranking in groups:
        entries = sorted(ranking.entries, key=lambda entry: entry.measurement.backend != LOCAL)
        entries += [ranking.limit] if ranking.limit else []
        for entry in entries:
            row = {title: label if entry is entries[0] else "", **cells(entry, ranking)}
            rows.append((row, style_of(entry, ranking), entry is entries[-1]))
    titles = [*dict.fromkeys(column for row, _, _ in rows for column in row if column)]
    table = new_table(titles, left=2 if title else 1)
    for row, style, last in rows:
        table.add_row(*(Text(row.get(each, "")) for each in titles), style=style, end_section=last)
    return table
