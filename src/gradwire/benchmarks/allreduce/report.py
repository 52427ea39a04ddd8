"""An all-reduce result as a table with its notes."""

from rich.table import Table
from rich.text import Text

from gradwire.benchmarks.allreduce.findings import bandwidth_findings
from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import interval, new_table, of_limit, style_of, where
from gradwire.render.verdict import verdict
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import Result
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_gigabytes, format_seconds, format_size


def _heading(result: Result) -> str:
    first, workload = result.measurements[0], result.workload
    subject = settings_of(first).dtype or "tensors"
    if model := settings_of(first).model:
        subject = f"{format_size(first.bytes)} of {subject}"
        if {"parameters", "tensors", "bucket_bytes"} <= workload.keys():
            subject = (
                f"{counted(workload['parameters'], 'parameter')}, {subject} in "
                f"{counted(workload['tensors'], 'tensor')}"
            )
            if len({settings_of(row).bucket_bytes for row in result.measurements}) == 1:
                subject += f", {counted(len(workload['bucket_bytes']), 'bucket')}"
        subject = f"{model}: {subject}"
    return f"All-reduce of {subject}\n{where(result)}"


def _cells(entry: Entry, ranking: Ranking) -> list[str]:
    return [
        entry.name,
        format_seconds(entry.seconds.median),
        interval(entry),
        format_gigabytes(entry.rate),
        format_gigabytes(entry.rate * bus_factor(entry.measurement.ranks)),
        of_limit(entry, ranking),
    ]


def _extras(entry: Entry) -> dict[str, str]:
    """Columns that only some runs have."""
    row, extras = entry.measurement, {}
    if per_step := settings_of(row).iters_per_step:
        extras[f"step\nof {per_step}"] = format_seconds(entry.seconds.median * per_step)
    if row.relative_error is not None:
        extras["error vs\nfloat64"] = f"{row.relative_error:.1e}"
    return extras


def _table(found: list[Ranking]) -> Table:
    sweep = len({ranking.bytes for ranking in found}) > 1
    extras = [*{title: 0 for each in found for entry in each.entries for title in _extras(entry)}]
    titles = ["backend", "time", "95%\ninterval", "algbw\nGB/s", "busbw\nGB/s", "of\nlimit"]
    table = new_table(["size"] * sweep + titles + extras, left=1 + sweep)
    for ranking in found:
        size = format_size(ranking.bytes)
        for entry in [*ranking.entries, *filter(None, [ranking.limit])]:
            cells = [size] * sweep + _cells(entry, ranking)
            cells += [_extras(entry).get(title, "") for title in extras]
            table.add_row(*map(Text, cells), style=style_of(entry, ranking))
            size = ""
        table.add_section()
    return table


def render_allreduce(result: Result) -> list[Text | Table]:
    found = rankings(result.measurements)
    parts: list[Text | Table] = [Text(_heading(result) + "\n")]
    if found:
        parts += [_table(found), Text()]
    closing = verdict(found)
    if found and result.measurements[0].ranks == 1:
        closing = "One rank has nothing to exchange, so these times are only the cost of a call."
    return [*parts, *notes(result, found), Text(closing, style="bold")]


REPORT = ReportSpec(
    kind="allreduce", tables=render_allreduce, charts=sweep_charts, findings=bandwidth_findings
)
