"""A tuning run: what was tried, what was confirmed, and what to change."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.train.advice import change_to
from gradwire.benchmarks.train.charts import step_charts
from gradwire.benchmarks.train.findings import tuning_findings
from gradwire.benchmarks.tune.choice import WORTHWHILE, Choice, beats, choices
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, step_columns, where
from gradwire.render.verdict import MORE_LAUNCHES
from gradwire.results.comparison import compare, needs_more_launches
from gradwire.results.ranking import Entry, name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import CONFIRMATION
from gradwire.results.settings import settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.training.strategies.registry import strategy_of
from gradwire.units import format_size, listed, times


def _table(rows: list[Measurement]) -> Part:
    steps = step_columns([row for row in rows if row.seconds])
    table = new_table(["heat", "candidate", *steps], left=2)
    for stage in dict.fromkeys(settings_of(row).stage for row in rows):
        entries = [
            Entry(name_of(row), row.seconds, row)
            for row in rows
            if row.seconds and settings_of(row).stage == stage
        ]
        entries.sort(key=lambda entry: compared_seconds(entry.measurement))
        for index, entry in enumerate(entries):
            cells = [cell(entry) for cell in steps.values()]
            add_row(table, ["" if index else stage, entry.name, *cells])
        table.add_section()
    return table


def _gain(row: Measurement, base: Measurement) -> str:
    return f"{times(compare(base, row).ratio)} as fast as {name_of(base)}"


def _buckets(rows: list[Measurement], choice: Choice) -> Iterator[str]:
    best = choice.best
    tried = {
        size
        for row in rows
        if (strategy_of(row).kind == "torch") == (strategy_of(best).kind == "torch")
        and (size := settings_of(row).bucket_bytes) is not None
    }
    if tried and settings_of(best).bucket_bytes is None:
        sizes = listed([*map(format_size, sorted(tried))])
        yield f"  Bucket size: no clear difference from the default, or worse, at {sizes}."


def _unconfirmed(choice: Choice) -> Iterator[str]:
    """Name the fastest candidate, if only the lack of launches kept it from being advised."""
    fastest = min(choice.rows, key=compared_seconds)
    gain = compare(choice.best, fastest).ratio
    if gain >= WORTHWHILE and needs_more_launches(fastest, choice.best):
        yield (
            f"  {name_of(fastest)} was {_gain(fastest, choice.best)}, but that is not confirmed."
        )
        yield f"  {MORE_LAUNCHES}"


def _advice(result: Result) -> Iterator[str]:
    rows, (stock, plans) = result.measurements, choices(result)
    if stock and stock.best is stock.default:
        yield f"Staying on DDP: keep the default. Nothing clearly beat {name_of(stock.default)}."
        if "gradient_as_bucket_view" in stock.default.ddp_options:
            yield f"  It was timed as: {change_to(stock.default)}"
    elif stock:
        yield f"Staying on DDP: {name_of(stock.best)} is {_gain(stock.best, stock.default)}."
        yield f"  {change_to(stock.best)}"
    if stock:
        yield from _buckets(rows, stock)
        yield from _unconfirmed(stock)
    if not plans:
        yield "No plan was confirmed, so there is none to recommend."
        return
    best = plans.best
    if best is plans.default:
        yield f"Best plan: keep the default. Nothing clearly beat {name_of(best)}."
    else:
        yield f"Best plan: {name_of(best)} is {_gain(best, plans.default)}."
    yield f"  {change_to(best)}"
    yield from _buckets(rows, plans)
    yield from _unconfirmed(plans)
    if stock and beats(best, stock.best, len(plans.rows)):
        yield f"That plan is {_gain(best, stock.default)}."
    elif stock:
        yield f"That plan does not clearly beat {name_of(stock.best)}, so you may stay on DDP."


def render_tuning(result: Result) -> list[Part]:
    rows = result.measurements
    settings = settings_of(rows[0])
    data = " on synthetic data" * (settings.data == "synthetic")
    heading = f"Tuning {settings.model}{data}\n{where(result)}\n"
    said = notes(result, [])
    if any(settings_of(row).stage == CONFIRMATION for row in rows):
        said.append(Text("Compare steps only within a heat. The advice rests on the last alone.\n"))
    advice = [Text(line, style="" if line[0] == " " else "bold") for line in _advice(result)]
    return [Text(heading), _table(rows), Text(), *said, *advice]


REPORT = ReportSpec(
    kind="tuning",
    tables=render_tuning,
    charts=step_charts,
    chart_title="Tuning",
    findings=tuning_findings,
)
