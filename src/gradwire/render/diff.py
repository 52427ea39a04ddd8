"""Two results side by side, and what the gate makes of them."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.render.tables import Part, add_row, case_of, full_name, new_table
from gradwire.results.comparison import LAUNCH_NOISE, is_compared_per_sample
from gradwire.results.diff import Match, ResultDiff, differences
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.throughput import compared_seconds
from gradwire.units import counted, format_seconds

_MOST_NAMED = 10


def _cells(match: Match) -> list[str]:
    value, low, high, verdict = match.comparison
    span, word = "unknown", ""
    if low and high and high < 100 * low:
        span, word = f"{low:.2f}-{high:.2f}", verdict.replace("same", "")
    seconds = [format_seconds(compared_seconds(row)) for row in (match.old, match.new)]
    return [*seconds, f"{value:.2f}", span, word]


def _some(lead: str, rows: list[Measurement]) -> Iterator[str]:
    for row in rows[:_MOST_NAMED]:
        yield f"{lead}: {full_name(row)}{f' ({row.reason})' if row.reason else ''}."
    if len(rows) > _MOST_NAMED:
        yield f"{lead}: {len(rows) - _MOST_NAMED} more rows."


def defects(found: ResultDiff, files: dict[str, Result]) -> list[str]:
    """What fails a gate, however fast the rows are."""
    return [
        *(f"Incomplete: the {age} run did not finish." for age in files if not files[age].complete),
        *_some("FAILED", found.failed),
        *_some("Missing now", found.missing),
        *["No row of one file matches a row of the other."] * (not found.gated),
    ]


def render_comparison(found: ResultDiff, old: Result, new: Result) -> list[Part]:
    parts: list[Part] = []
    if found.matches:
        titles = ["benchmark", "case", "backend", "old", "new", "new\n/ old", "95%\ninterval", ""]
        table = new_table(titles, left=3)
        for match in found.matches:
            row = match.new
            add_row(table, [row.benchmark, case_of(row), name_of(row), *_cells(match)])
        parts += [table, Text()]
    if changes := [*differences(old, new)]:
        table = new_table(["what differs", "old", "new"], left=3)
        for change in changes:
            add_row(table, [*change])
        parts += [table, Text()]
    said = ["The environments do not differ in anything that the files record."] * (not changes)
    said += _some("Only in the new file", found.added)
    said += defects(found, {"old": old, "new": new})
    if found.gated and found.fewest_launches < 2 and found.gated[0].new.statistic != "mean_rank":
        said.append(
            f"For a run with one launch the intervals assume that launches differ by "
            f"{LAUNCH_NOISE:.0%}, and may be too narrow; measure both with --launches 5."
        )
    if any(is_compared_per_sample(each.new, each.old) for each in found.matches):
        said.append("Where the batches vary in size, new / old is of the time per sample.")
    return [*parts, *map(Text, said)]


def render_gate(found: ResultDiff, slower: list[Match], allowed: float) -> list[Part]:
    limit = f"{allowed * 100:g}%"
    said = [
        f"SLOWER: {full_name(each.new)}, by {each.comparison.ratio - 1:.0%}." for each in slower
    ]
    caught = {*map(id, slower)}
    unsure = [
        e.new for e in found.gated if e.comparison.ratio > 1 + allowed and id(e) not in caught
    ]
    said[:0] = _some(f"Too noisy to tell whether it is over {limit}; add --launches", unsure)
    rows = counted(len(found.gated), "row")
    closing = f"{len(slower) or 'None'} of {rows} clearly slower by more than {limit}."
    return [*map(Text, said), Text(closing, style="bold")]
