"""A transfer result as tables and sentences."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from gradwire.benchmarks.allreduce.findings import bandwidth_findings
from gradwire.benchmarks.fetch.notes import idle_ranks_note
from gradwire.benchmarks.transfer.sweeps import costs, fall, series
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.sweep_charts import sweep_charts
from gradwire.render.tables import interval, new_table, of_limit, percent, style_of, where
from gradwire.render.verdict import verdict
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import LOCAL, Result
from gradwire.results.settings import settings_of
from gradwire.units import figures, format_seconds, format_size, listed


def _rate(entry: Entry) -> str:
    return figures(entry.rate / 1e6)


def _table(found: list[Ranking]) -> Table:
    sweep = len(found) > 1
    titles = ["backend", "time", "95%\ninterval", "rate\nMB/s", "of\nlocal", "of\nlimit"]
    table = new_table(["size"] * sweep + titles, left=1 + sweep)
    for ranking in found:
        size = format_size(ranking.bytes)
        locals_ = [entry for entry in ranking.entries if entry.measurement.backend == LOCAL]
        for entry in [*locals_, *ranking.rivals, *filter(None, [ranking.limit])]:
            local = ranking.local_for(entry) if entry in ranking.rivals else None
            cells = [entry.name, format_seconds(entry.seconds.median), interval(entry)]
            cells += [_rate(entry), percent(entry.rate / local.rate if local else None)]
            cells = [*[size] * sweep, *cells, of_limit(entry, ranking)]
            table.add_row(*map(Text, cells), style=style_of(entry, ranking))
            size = ""
        table.add_section()
    return table


def _costs(found: list[Ranking]) -> list[Text | Table]:
    table = new_table(["backend", "fixed\ncost", "cost\nper MB", "bytes cost\nas much at"], left=1)
    unknown = False
    for name, entries in series(found).items():
        each = costs(entries)
        fixed, per_byte = each.fixed, each.per_byte
        unknown |= not (fixed and per_byte)
        cells = [
            format_seconds(fixed) if fixed else "?",
            format_seconds(per_byte * 1e6) if per_byte else "?",
            format_size(round(float(f"{fixed / per_byte:.2g}"))) if fixed and per_byte else "",
        ]
        table.add_row(*map(Text, [name, *cells]))
    hint = [Text("? The sweep does not reach it; try --sizes 1KiB..256MiB.")] * unknown
    return [table, Text(), *hint]


def _falls(found: list[Ranking]) -> Iterator[str]:
    by_size = {ranking.bytes: ranking for ranking in found}
    with_the_cache = []
    for name, entries in series(found).items():
        if entries[0].measurement.backend == LOCAL or not (fell := fall(entries)):
            continue
        peak, last = fell
        before, after = (by_size[each.measurement.bytes].local_for(each) for each in fell)
        # The addition is part of the time, and slows down by itself once it misses the cache.
        added = 1 / last.rate - 1 / peak.rate
        if before and after and 1 / after.rate - 1 / before.rate >= added / 2:
            with_the_cache.append(name)
        else:
            yield (
                f"{name} slows as the size grows: {_rate(peak)} MB/s at "
                f"{format_size(peak.measurement.bytes)}, but {_rate(last)} at "
                f"{format_size(last.measurement.bytes)}."
            )
    if with_the_cache:
        yield (
            f"The rate of {listed(with_the_cache)} falls as the size grows, but so does the "
            "local one: the vectors outgrow the processor's cache."
        )


def render_transfer(result: Result) -> list[Text | Table]:
    found, first = rankings(result.measurements), result.measurements[0]
    sizes = {each.bytes for each in result.measurements}
    amount = f"{format_size(first.bytes)} of " if len(sizes) == 1 else ""
    dtype = settings_of(first).dtype or "data"
    heading = f"Transfer: fetch {amount}{dtype} and add it\n{where(result)}\n"
    parts: list[Text | Table] = [Text(heading)]
    if found:
        parts += [_table(found), Text()]
    if len(found) > 1:
        parts += [*_costs(found), *map(Text, _falls(found))]
    return [
        *parts,
        *idle_ranks_note(result),
        *notes(result, found),
        Text(verdict(found), style="bold"),
    ]


REPORT = ReportSpec(
    kind="transfer", tables=render_transfer, charts=sweep_charts, findings=bandwidth_findings
)
