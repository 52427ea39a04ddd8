"""Shows a transfer result as tables and sentences."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.allreduce.findings import bandwidth_findings
from gradwire.benchmarks.allreduce.report import size_table
from gradwire.benchmarks.fetch.notes import idle_ranks_note
from gradwire.benchmarks.tables import Cells
from gradwire.benchmarks.transfer.sweeps import entries_by_backend, fit_costs, rate_drop
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import Part, add_row, new_table, percent, where
from gradwire.render.verdict import verdict
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import LOCAL, Result
from gradwire.results.settings import settings_of
from gradwire.units import figures, format_seconds, format_size, listed


def _rate(entry: Entry) -> str:
    return figures(entry.rate / 1e6)


def _cells(entry: Entry, ranking: Ranking) -> Cells:
    local = ranking.local_for(entry) if entry in ranking.competitors else None
    share = percent(entry.rate / local.rate if local else None)
    return {"rate\nMB/s": _rate(entry), "speed vs\nno transfer": share}


def _cost_table(found: list[Ranking]) -> list[Part]:
    """Returns each backend's time, split into a fixed cost and a cost that grows with the size."""
    titles = ["backend", "fixed cost\nper call", "cost\nper MB", "size at which\nboth are equal"]
    table, unknown = new_table(titles, left=1), False
    for name, entries in entries_by_backend(found).items():
        fixed, per_byte = fit_costs(entries)
        unknown |= not (fixed and per_byte)
        cells = [
            format_seconds(fixed) if fixed else "?",
            format_seconds(per_byte * 1e6) if per_byte else "?",
            format_size(round(float(f"{fixed / per_byte:.2g}"))) if fixed and per_byte else "",
        ]
        add_row(table, [name, *cells])
    hint = Text("? These sizes do not show that cost; try --sizes 1KiB..256MiB.")
    return [Text(), table, Text(), *[hint] * unknown]


def _rate_drops(found: list[Ranking]) -> Iterator[str]:
    """Yields a sentence for the backends that slow down at large sizes, and if the cache is why."""
    by_size = {ranking.bytes: ranking for ranking in found}
    cache_bound = []
    for name, entries in entries_by_backend(found).items():
        if entries[0].measurement.backend == LOCAL or not (drop := rate_drop(entries)):
            continue
        peak, last = drop
        before, after = (by_size[each.measurement.bytes].local_for(each) for each in drop)
        # The addition is part of the time, and slows down by itself once it misses the cache.
        added = 1 / last.rate - 1 / peak.rate
        if before and after and 1 / after.rate - 1 / before.rate >= added / 2:
            cache_bound.append(name)
        else:
            yield (
                f"{name} slows as the size grows: {_rate(peak)} MB/s at "
                f"{format_size(peak.measurement.bytes)}, but {_rate(last)} at "
                f"{format_size(last.measurement.bytes)}."
            )
    if cache_bound:
        yield (
            f"The rate of {listed(cache_bound)} falls as the size grows, but so does the "
            "local one: the vectors outgrow the processor's cache."
        )


def render_transfer(result: Result) -> list[Part]:
    """Returns the heading, the tables, the notes, and a sentence on which backend was fastest."""
    found, first = rankings(result.measurements), result.measurements[0]
    sizes = {each.bytes for each in result.measurements}
    amount = f"{format_size(first.bytes)} of " if len(sizes) == 1 else ""
    dtype = settings_of(first).dtype or "data"
    subject = f"fetch {amount}{dtype} from another rank and add it to a local vector"
    parts = [Text(f"Transfer: {subject}\n{where(result)}\n"), *size_table(found, _cells)]
    if found:
        parts.append(Text("local: the same addition within one process, with no transfer."))
    if len(found) > 1:
        parts += [*_cost_table(found), *map(Text, _rate_drops(found))]
    parts += [*idle_ranks_note(result), *notes(result, found)]
    return [*parts, Text(verdict(found), style="bold")]


REPORT = ReportSpec(
    kind="transfer", tables=render_transfer, charts=sweep_charts, findings=bandwidth_findings
)
