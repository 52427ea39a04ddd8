"""Shows a tuning run: what was tried, what was confirmed, and what to change."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.benchmarks.tables import Cells, ranking_table, rankings_by
from gradwire.benchmarks.train.advice import change_to
from gradwire.benchmarks.train.charts import step_charts
from gradwire.benchmarks.train.findings import tuning_findings
from gradwire.benchmarks.tune.recommendation import (
    WORTHWHILE,
    Recommendation,
    is_worthwhile,
    recommendations,
)
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, step_columns, where
from gradwire.render.verdict import MORE_LAUNCHES
from gradwire.results.comparison import compare, needs_more_launches
from gradwire.results.ranking import Entry, Ranking, name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import CONFIRMATION
from gradwire.results.settings import settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.training.strategies.registry import is_lossy, strategy_of
from gradwire.units import format_size, listed, times


def _table(rows: list[Measurement]) -> Part:
    steps = step_columns([row for row in rows if row.seconds])

    def cells(entry: Entry, _: Ranking) -> Cells:
        return {"candidate": entry.name, **{title: cell(entry) for title, cell in steps.items()}}

    trials = rankings_by(rows, lambda row: settings_of(row).stage)
    return ranking_table("trial", trials.items(), cells)


def _gain(row: Measurement, base: Measurement) -> str:
    return f"{times(compare(base, row).ratio)} as fast as {name_of(base)}" + (
        ", but lossy" * is_lossy(row)
    )


def _outcome(advice: Recommendation) -> str:
    if advice.best is advice.default:
        return f"keep the default. Nothing clearly beat {name_of(advice.default)}."
    return f"{name_of(advice.best)} is {_gain(advice.best, advice.default)}."


def _buckets(rows: list[Measurement], advice: Recommendation) -> Iterator[str]:
    """Yields the bucket sizes that were tried, if the default one is still recommended."""
    best = advice.best
    tried = {
        size
        for row in rows
        if (strategy_of(row).kind == "torch") == (strategy_of(best).kind == "torch")
        and (size := settings_of(row).bucket_bytes) is not None
    }
    if tried and settings_of(best).bucket_bytes is None:
        sizes = listed([*map(format_size, sorted(tried))])
        yield f"  Buckets of {sizes} were not clearly faster than the default size."


def _unconfirmed(advice: Recommendation) -> Iterator[str]:
    """Names the fastest candidate, if only too few launches kept it from being recommended."""
    fastest = min(advice.rows, key=compared_seconds)
    gain = compare(advice.best, fastest).ratio
    if gain >= WORTHWHILE and needs_more_launches(fastest, advice.best):
        yield f"  {name_of(fastest)} was {_gain(fastest, advice.best)}, but that is unconfirmed."
        yield f"  {MORE_LAUNCHES}"


def _advice(result: Result) -> Iterator[str]:
    """Yields what to change when staying on DDP, and then the best plan for leaving it."""
    rows, (ddp, plans) = result.measurements, recommendations(result)
    if ddp:
        yield f"If you stay on DDP: {_outcome(ddp)}"
        if ddp.best is not ddp.default:
            yield f"  {change_to(ddp.best)}"
        elif "gradient_as_bucket_view" in ddp.default.ddp_options:
            yield f"  It was timed as: {change_to(ddp.default)}"
        yield from _buckets(rows, ddp)
        yield from _unconfirmed(ddp)
    if not plans:
        yield "No plan was confirmed, so there is none to recommend."
        return
    best = plans.best
    yield f"Best Gradwire plan: {_outcome(plans)}"
    yield f"  {change_to(best)}"
    yield from _buckets(rows, plans)
    yield from _unconfirmed(plans)
    if ddp and is_worthwhile(best, ddp.best, len(plans.rows)):
        yield f"That plan is {_gain(best, ddp.default)}."
    elif ddp:
        yield f"That plan does not clearly beat {name_of(ddp.best)}, so you may stay on DDP."


def render_tuning(result: Result) -> list[Part]:
    """Returns the table of all trials, the notes, and the recommendations."""
    rows = result.measurements
    settings = settings_of(rows[0])
    data = " on synthetic data" * (settings.data == "synthetic")
    heading = f"Tuning {settings.model}{data}\n{where(result)}\n"
    footnotes = notes(result, [])
    if any(settings_of(row).stage == CONFIRMATION for row in rows):
        footnotes.append(
            Text("Compare times only within a trial. Only the confirmation decides.\n")
        )
    advice = [Text(line, style="" if line[0] == " " else "bold") for line in _advice(result)]
    return [Text(heading), _table(rows), Text(), *footnotes, *advice]


REPORT = ReportSpec(
    kind="tuning",
    tables=render_tuning,
    charts=step_charts,
    chart_title="Tuning",
    findings=tuning_findings,
)
