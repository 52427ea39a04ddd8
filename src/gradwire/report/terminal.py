"""An all-reduce result as a table with its notes."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from gradwire.analysis.standings import Entry, Standing, name_of, standings
from gradwire.plan.traffic import bus_factor
from gradwire.report.verdict import verdict
from gradwire.results.schema import Result
from gradwire.units import counted, figures, format_seconds, format_size, time_unit


def _heading(result: Result) -> str:
    first, workload, machine = result.measurements[0], result.workload, result.environment
    subject = first.settings["dtype"]
    if "model" in first.settings:
        subject = (
            f"{first.settings['model']}: {counted(workload['parameters'], 'parameter')}, "
            f"{format_size(first.bytes)} of {subject} in {counted(workload['tensors'], 'tensor')}, "
            f"{counted(len(workload['bucket_bytes']), 'bucket')}"
        )
    where = f"{counted(machine['cores'], 'core')} of {machine['processor']}"
    if machine["cpu_quota"]:
        where += f", limited to {machine['cpu_quota']:g}"
    gpus = {rank["gpu"] for rank in machine.get("ranks", []) if rank["gpu"]}
    return f"All-reduce of {subject}\n{counted(first.ranks, 'rank')} on {', '.join(gpus) or where}"


def _interval(entry: Entry) -> str:
    seconds = entry.seconds
    if seconds.low is None or seconds.high is None:
        return "unknown"
    _, scale = time_unit(seconds.median)
    return f"{figures(seconds.low / scale)}-{figures(seconds.high / scale)}"


def _bandwidth(rate: float) -> str:
    return figures(rate) if rate >= 0.01 else f"{rate:.4f}"


def _cells(entry: Entry, standing: Standing) -> list[str]:
    rate = standing.bytes / entry.seconds.median / 1e9
    share = standing.share_of_limit(entry)
    percent = "" if share is None else "<1%" if share < 0.01 else f"{share:.0%}"
    return [
        entry.name,
        format_seconds(entry.seconds.median),
        _interval(entry),
        _bandwidth(rate),
        _bandwidth(rate * bus_factor(entry.measurement.ranks)),
        percent + ("!" if standing.beats_limit(entry) else ""),
    ]


def _table(found: list[Standing]) -> Table:
    sweep = len(found) > 1
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    titles = ["backend", "time", "95%\ninterval", "algbw\nGB/s", "busbw\nGB/s", "of\nlimit"]
    for title in ["size"] * sweep + titles:
        if title == "backend":
            table.add_column(title, overflow="fold")
        else:  # a number cut short would be another number
            table.add_column(title, justify="right", no_wrap=True, overflow="fold")
    for standing in found:
        winner = standing.leaders[0] if len(standing.leaders) == 1 else None
        size = format_size(standing.bytes)
        for entry in [*standing.entries, *filter(None, [standing.limit])]:
            style = "bold" if entry is winner else "dim" if entry is standing.limit else ""
            table.add_row(*map(Text, [size] * sweep + _cells(entry, standing)), style=style)
            size = ""
        table.add_section()
    return table


def _notes(result: Result, found: list[Standing]) -> Iterator[str]:
    yield from result.workload.get("notes", [])
    if len(found) == 1:
        firsts = [
            f"{entry.name} {format_seconds(entry.measurement.first_call_seconds)}"
            for entry in found[0].entries
            if entry.measurement.first_call_seconds
        ]
        yield f"First call, not counted above: {', '.join(firsts)}."
    if any(standing.beats_limit(entry) for standing in found for entry in standing.entries):
        yield "! Faster than the measured limit, so one of the two figures is off."
    for each in result.measurements:
        if each.status == "skipped":
            yield f"Skipped {name_of(each)}: {each.reason}."
        elif each.status == "failed":
            yield f"FAILED {name_of(each)} at {format_size(each.bytes)}: {each.reason}."
    if not result.complete:
        yield "The run did not finish; these are the rounds that it completed."


def render(result: Result) -> list[Text | Table]:
    found = standings(result)
    parts: list[Text | Table] = [Text(_heading(result) + "\n")]
    if found:
        parts += [_table(found), Text()]
    parts += map(Text, dict.fromkeys(_notes(result, found)))
    return [*parts, Text(verdict(found), style="bold")]
