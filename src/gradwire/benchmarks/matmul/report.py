"""Shows a matmul result as tables and sentences."""

from rich.table import Table
from rich.text import Text

from gradwire.benchmarks.fetch.notes import idle_ranks_note
from gradwire.benchmarks.matmul.charts import overhead_charts
from gradwire.benchmarks.matmul.overhead import (
    NEGLIGIBLE,
    Overhead,
    by_shape,
    estimated_break_even,
    measured_break_even,
    overheads,
)
from gradwire.benchmarks.tables import Cells, ranking_table, time_cells
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, where
from gradwire.results.ranking import Entry, Ranking
from gradwire.results.schema import Result
from gradwire.units import format_seconds, format_size


def _cells(entry: Entry, ranking: Ranking) -> Cells:
    cells = time_cells(entry)
    if entry in ranking.competitors and (local := ranking.local_for(entry)):
        overhead = Overhead(entry, local)
        cells["fetch\noverhead"] = format_seconds(overhead.seconds) if overhead.clear else "unclear"
        cells["time vs\nlocal weights"] = f"{overhead.ratio:.2f}x"
    return cells


def _break_even_table(found: dict[str, list[Overhead]]) -> Table:
    table = new_table(["backend", "measured", "estimated"], left=1)
    for name, series in found.items():
        measured, estimate = measured_break_even(series), estimated_break_even(series)
        beyond = f"above {series[-1].batch:,}" if series[-1].clearly_matters else "unclear"
        rounded = f"{float(f'{estimate:.2g}'):,.0f}" if estimate else ""
        add_row(table, [name, f"{measured:,}" if measured else beyond, rounded])
    return table


def render_matmul(result: Result) -> list[Part]:
    """Returns, for each shape of the weights, the times and the batch size that hides the fetch."""
    shapes = by_shape(result.measurements)
    heading = f"Matmul: local weights against weights fetched on every call\n{where(result)}\n"
    parts: list[Part] = [Text(heading)]
    for (features, hidden), batches in shapes.items():
        size = format_size(next(iter(batches.values())).bytes)
        title = f"Weights of {features:,} features x {hidden:,} hidden: {size} of float32\n"
        groups = [(f"{batch:,}", ranking) for batch, ranking in batches.items()]
        parts += [Text(title), ranking_table("batch", groups, _cells), Text()]
        if found := overheads(batches):
            title = f"The smallest batch size at which fetching adds under {NEGLIGIBLE:.0%}:\n"
            parts += [Text(title, style="bold"), _break_even_table(found), Text()]
    everything = [ranking for batches in shapes.values() for ranking in batches.values()]
    return [*parts, *idle_ranks_note(result), *notes(result, everything)]


REPORT = ReportSpec(
    kind="matmul",
    tables=render_matmul,
    charts=overhead_charts,
    accepts=lambda settings: settings.batch_size and settings.num_features and settings.num_hidden,
)
