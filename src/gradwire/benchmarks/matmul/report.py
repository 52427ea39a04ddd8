"""A matmul result as tables and sentences."""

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
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import interval, new_table, where
from gradwire.results.ranking import Ranking
from gradwire.results.schema import LOCAL, Result
from gradwire.units import format_seconds, format_size


def _overhead_cells(each: Overhead | None) -> list[str]:
    if each is None:
        return ["", ""]
    return [format_seconds(each.seconds) if each.clear else "unclear", f"{each.ratio:.2f}x"]


def _table(batches: dict[int, Ranking]) -> Table:
    titles = ["batch", "backend", "time", "95%\ninterval", "overhead", "remote\n/ local"]
    table = new_table(titles, left=2)
    for batch, ranking in batches.items():
        label = f"{batch:,}"
        locals_ = [entry for entry in ranking.entries if entry.measurement.backend == LOCAL]
        found = overheads({batch: ranking})
        for entry in [*locals_, *ranking.rivals]:
            cells = [label, entry.name, format_seconds(entry.seconds.median), interval(entry)]
            cells += _overhead_cells(next(iter(found.get(entry.name, [])), None))
            table.add_row(*map(Text, cells))
            label = ""
        table.add_section()
    return table


def _break_evens(found: dict[str, list[Overhead]]) -> Table:
    table = new_table(["backend", "measured", "estimated"], left=1)
    for name, series in found.items():
        measured, estimate = measured_break_even(series), estimated_break_even(series)
        beyond = f"above {series[-1].batch:,}" if series[-1].clearly_matters else "unclear"
        cells = [
            f"{measured:,}" if measured else beyond,
            f"{float(f'{estimate:.2g}'):,.0f}" if estimate else "",
        ]
        table.add_row(*map(Text, [name, *cells]))
    return table


def render_matmul(result: Result) -> list[Text | Table]:
    shapes = by_shape(result.measurements)
    heading = f"Matmul: local weights against weights fetched on every call\n{where(result)}\n"
    parts: list[Text | Table] = [Text(heading)]
    for (features, hidden), batches in shapes.items():
        size = format_size(next(iter(batches.values())).bytes)
        title = f"Weights of {features:,} features x {hidden:,} hidden: {size} of float32\n"
        parts += [Text(title), _table(batches), Text()]
        if found := overheads(batches):
            title = f"The overhead is under {NEGLIGIBLE:.0%} from a batch of:\n"
            parts += [Text(title, style="bold"), _break_evens(found), Text()]
    everything = [ranking for batches in shapes.values() for ranking in batches.values()]
    return [*parts, *idle_ranks_note(result), *notes(result, everything)]


REPORT = ReportSpec(
    kind="matmul",
    tables=render_matmul,
    charts=overhead_charts,
    accepts=lambda settings: settings.batch_size and settings.num_features and settings.num_hidden,
)
