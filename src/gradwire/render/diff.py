"""Formats two results side by side, and the outcome of the `--fail-slower` gate."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.render.tables import Part, add_row, case_name, full_name, new_table
from gradwire.results.comparison import LAUNCH_NOISE, is_compared_per_sample
from gradwire.results.diff import Match, ResultDiff, differences
from gradwire.results.job import JOB_PARTS, Job
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.throughput import compared_seconds
from gradwire.units import counted, format_seconds

_MAX_NAMED = 10


def _cells(match: Match) -> list[str]:
    """Returns the old and new times, their ratio, its interval, and the verdict if it is clear."""
    value, low, high, verdict = match.comparison
    span, word = "unknown", ""
    if low and high and high < 100 * low:
        span, word = f"{low:.2f}-{high:.2f}", verdict.replace("same", "")
    seconds = [format_seconds(compared_seconds(row)) for row in (match.old, match.new)]
    return [*seconds, f"{value:.2f}", span, word]


def _list_rows(lead: str, rows: list[Measurement]) -> Iterator[str]:
    """Yields a sentence that starts with `lead` for each of the first rows, and counts the rest."""
    for row in rows[:_MAX_NAMED]:
        yield f"{lead}: {full_name(row)}{f' ({row.reason})' if row.reason else ''}."
    if len(rows) > _MAX_NAMED:
        yield f"{lead}: {counted(len(rows) - _MAX_NAMED, 'more row')}."


def defects(found: ResultDiff, files: dict[str, Result]) -> list[str]:
    """Returns the reasons to fail the gate whatever the times are. `files` has "old" and "new"."""
    return [
        *(f"Incomplete: the {age} run did not finish." for age in files if not files[age].complete),
        *_list_rows("FAILED", found.failed),
        *_list_rows("Missing from the new file", found.missing),
        *["No row of one file matches a row of the other."] * (not found.gated),
    ]


def _changed_parts(old: Job, new: Job) -> list[Part]:
    """Returns the parts of two watched jobs' steps side by side, and which changed most."""
    table = new_table(["part of the step", "old", "new", "change"], left=1)
    changes = {part: new.mean_part(part) - old.mean_part(part) for part in JOB_PARTS}
    for part, change in changes.items():
        times = [format_seconds(each) for each in (old.mean_part(part), new.mean_part(part))]
        add_row(table, [part, *times, "-+"[change >= 0] + format_seconds(abs(change))])
    total = sum(changes.values())
    # Waiting only mirrors another rank's delay, so the cause is among the other parts.
    most = max(changes.keys() - {"waiting"}, key=lambda part: changes[part] * total)
    lines = [
        "The parts are means over the ranks. Each job ran once, so the interval assumes that runs "
        f"differ by {LAUNCH_NOISE:.0%}."
    ]
    if old.has_only_launch_times or new.has_only_launch_times:
        lines.append("On a GPU, the parts show only where the host waited.")
    elif abs(total) >= LAUNCH_NOISE * old.step_seconds:
        lines.insert(0, f"The part that {'grew' if total > 0 else 'shrank'} most is {most}.")
    return [table, Text(), *map(Text, lines), Text()]


def render_comparison(found: ResultDiff, old: Result, new: Result) -> list[Part]:
    """Returns the table of matched rows, the differences of the environments, and notes."""
    parts: list[Part] = []
    if found.matches:
        titles = ["benchmark", "case", "backend", "old", "new", "new\n/ old", "95%\ninterval", ""]
        table = new_table(titles, left=3)
        for match in found.matches:
            row = match.new
            add_row(table, [row.benchmark, case_name(row), name_of(row), *_cells(match)])
        parts += [table, Text()]
    if old.job and new.job and old.job.measured_steps and new.job.measured_steps:
        parts += _changed_parts(old.job, new.job)
    if changes := [*differences(old, new)]:
        table = new_table(["environment", "old", "new"], left=3)
        for change in changes:
            add_row(table, [*change])
        parts += [table, Text()]
    lines = ["The environments do not differ in anything that the files record."] * (not changes)
    lines += _list_rows("Only in the new file", found.added)
    lines += defects(found, {"old": old, "new": new})
    if found.gated and found.fewest_launches < 2 and found.gated[0].new.statistic != "mean_rank":
        lines.append(
            "One launch of the ranks cannot show how much times vary between launches. The "
            f"intervals assume {LAUNCH_NOISE:.0%}, and may be too narrow; measure both with "
            "--launches 5."
        )
    if any(is_compared_per_sample(each.new, each.old) for each in found.matches):
        lines.append("Where the batches vary in size, new / old compares the time per sample.")
    return [*parts, *map(Text, lines)]


def render_gate(found: ResultDiff, slower: list[Match], allowed: float) -> list[Part]:
    """Returns which rows are clearly slower by more than `allowed`, and which may be."""
    limit, reported = f"{allowed * 100:g}%", {*map(id, slower)}
    over = [match for match in found.gated if match.comparison.ratio > 1 + allowed]
    unsure = [match.new for match in over if id(match) not in reported]
    lines = [
        *_list_rows(f"Too noisy to tell whether over {limit} slower (raise --launches)", unsure),
        *(f"SLOWER: {full_name(each.new)}, by {each.comparison.ratio - 1:.0%}." for each in slower),
    ]
    rows, verb = counted(len(found.gated), "row"), "are" if len(slower) > 1 else "is"
    closing = f"{len(slower) or 'None'} of {rows} {verb} clearly slower by more than {limit}."
    return [*map(Text, lines), Text(closing, style="bold")]
