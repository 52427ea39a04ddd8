"""Shows the result of an all-reduce, or of another collective, as a table with its notes."""

from collections.abc import Callable
from dataclasses import replace

from rich.text import Text

from gradwire.benchmarks.allreduce.findings import bandwidth_findings
from gradwire.benchmarks.tables import Cells, ranking_table, time_cells
from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import Part, of_limit, where
from gradwire.render.verdict import verdict
from gradwire.results.ranking import Entry, Ranking, name_of, rankings
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import COLLECTIVE
from gradwire.results.settings import settings_of
from gradwire.system.messages import print_message
from gradwire.units import counted, format_gigabytes, format_seconds, format_size


def limiting_hardware(limit: Entry) -> str:
    """Returns the hardware whose bandwidth the `limit` row measures."""
    return "link" if limit.measurement.hosts > 1 else "memory"


def size_table(found: list[Ranking], cells: Callable[[Entry, Ranking], Cells]) -> list[Part]:
    """Returns a table of `cells` for each size, with each row's share of the hardware limit."""
    limit = next((ranking.limit for ranking in found if ranking.limit), None)
    hardware = limiting_hardware(limit) if limit else ""

    def with_share(entry: Entry, ranking: Ranking) -> Cells:
        share = {f"of {hardware}\nbandwidth": of_limit(entry, ranking)} if limit else {}
        return time_cells(entry) | cells(entry, ranking) | share

    title = "size" if len({ranking.bytes for ranking in found}) > 1 else ""
    table = ranking_table(title, [(format_size(each.bytes), each) for each in found], with_share)
    legend = Text(f"limit: the time that the {hardware} alone needs for the same bytes.")
    return [table, Text(), *([legend] if limit else [])] if found else []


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
    name = "All-reduce" if first.benchmark == "allreduce" else first.benchmark
    return f"{name} of {subject}\n{where(result)}\n"


def _cells(entry: Entry, _: Ranking) -> Cells:
    row = entry.measurement
    cells = {
        "algbw\nGB/s": format_gigabytes(entry.rate),
        "busbw\nGB/s": format_gigabytes(entry.rate * bus_factor(row.ranks, row.benchmark)),
    }
    if per_step := settings_of(row).iters_per_step:
        cells[f"step of\n{per_step} calls"] = format_seconds(entry.seconds.median * per_step)
    if row.relative_error is not None:
        cells["error vs\nfloat64"] = f"{row.relative_error:.1e}"
    return cells


def render_allreduce(result: Result) -> list[Part]:
    """Returns the heading, the table, the notes, and a sentence on which backend was fastest."""
    found = rankings(result.measurements)
    parts = [Text(_heading(result)), *size_table(found, _cells)]
    if any(row.seconds and settings_of(row).buffers == "shared" for row in result.measurements):
        parts.append(Text("own buffers: the tensors are already in shared memory. Not ranked."))
    closing = verdict(found)
    if found and result.measurements[0].ranks == 1:
        closing = "One rank has nothing to exchange, so these times are only the cost of a call."
    return [*parts, *notes(result, found), Text(closing, style="bold")]


def print_steps(every: int, row: Measurement, new_samples: int) -> None:
    """Prints the time of each of the row's newest steps whose number is a multiple of `every`."""
    times = [time for turn in row.samples[-1] for time in turn]
    for number, time in list(enumerate(times, start=1))[-new_samples:]:
        if number % every == 0:
            step = format_seconds(time * (settings_of(row).iters_per_step or 1))
            print_message(f"{name_of(row)}, step {number}: {step}")


REPORT = ReportSpec(
    kind="allreduce", tables=render_allreduce, charts=sweep_charts, findings=bandwidth_findings
)
OTHER_OPS_REPORT = replace(REPORT, kind=COLLECTIVE)
