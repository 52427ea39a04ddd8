"""An all-reduce result as a table with its notes."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from gradwire.analysis.standings import Entry, Standing, name_of, standings
from gradwire.analysis.statistics import usable
from gradwire.plan.traffic import bus_factor
from gradwire.report.tables import new_table, where
from gradwire.report.verdict import verdict
from gradwire.results.schema import Result
from gradwire.units import counted, figures, format_seconds, format_size, time_unit


def _heading(result: Result) -> str:
    first, workload = result.measurements[0], result.workload
    subject = first.settings["dtype"]
    if "model" in first.settings:
        subject = (
            f"{first.settings['model']}: {counted(workload['parameters'], 'parameter')}, "
            f"{format_size(first.bytes)} of {subject} in {counted(workload['tensors'], 'tensor')}, "
            f"{counted(len(workload['bucket_bytes']), 'bucket')}"
        )
    return f"All-reduce of {subject}\n{where(result)}"


def _interval(entry: Entry) -> str:
    seconds = entry.seconds
    if seconds.low is None or seconds.high is None or not usable(seconds):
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


def _extras(entry: Entry) -> dict[str, str]:
    """Columns that only some runs have."""
    row, extras = entry.measurement, {}
    if per_step := row.settings.get("iters_per_step"):
        extras[f"step\nof {per_step}"] = format_seconds(entry.seconds.median * per_step)
    if row.relative_error is not None:
        extras["error vs\nfloat64"] = f"{row.relative_error:.1e}"
    return extras


def _table(found: list[Standing]) -> Table:
    sweep = len({standing.bytes for standing in found}) > 1
    extras = [*{title: 0 for each in found for entry in each.entries for title in _extras(entry)}]
    titles = ["backend", "time", "95%\ninterval", "algbw\nGB/s", "busbw\nGB/s", "of\nlimit"]
    table = new_table(["size"] * sweep + titles + extras, left=1 + sweep)
    for standing in found:
        winner = standing.leaders[0] if len(standing.leaders) == 1 else None
        size = format_size(standing.bytes)
        for entry in [*standing.entries, *filter(None, [standing.limit])]:
            style = "bold" if entry is winner else "dim" if entry is standing.limit else ""
            cells = [size] * sweep + _cells(entry, standing)
            cells += [_extras(entry).get(title, "") for title in extras]
            table.add_row(*map(Text, cells), style=style)
            size = ""
        table.add_section()
    return table


def _notes(result: Result, found: list[Standing]) -> Iterator[str]:
    yield from result.workload.get("notes", [])
    firsts = [
        f"{entry.name} {format_seconds(entry.measurement.first_call_seconds)}"
        for standing in found
        for entry in standing.entries
        if entry.measurement.first_call_seconds
    ]
    if firsts and len(found) == 1 and len(firsts) <= 6:
        yield f"First call, not counted above: {', '.join(firsts)}."
    if found and len(result.environment["hosts"]) > 1 and not found[0].limit:
        yield "A socket is no limit for GPUs or RDMA; give the link's rate with --link."
    ranks = result.environment["ranks"]
    if result.environment["launcher"] == "mpirun" and {len(r["affinity"]) for r in ranks} == {1}:
        yield "Each rank had one core. If mpirun bound them so, `--bind-to none` frees the rest."
    if len(result.environment["hosts"]) == 1 and result.environment.get("link_bytes_per_second"):
        yield "All ranks were on one host, so --link was not used."
    if any(standing.beats_limit(entry) for standing in found for entry in standing.entries):
        yield "! Faster than the measured limit, so one of the two figures is off."
    for each in result.measurements:
        if each.status == "skipped":
            yield f"Skipped {each.backend}: {each.reason}."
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
