"""A training result as tables and sentences."""

import math
from collections.abc import Iterator
from itertools import islice

from rich.table import Table
from rich.text import Text

from gradwire.benchmarks.train.charts import training_charts
from gradwire.benchmarks.train.findings import training_findings
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import new_table, percent, step_columns, where
from gradwire.render.verdict import verdict
from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking, name_of, rankings
from gradwire.results.schema import PARTS, Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.results.throughput import (
    batches_vary,
    compared_seconds,
    mean_batch,
    samples_per_step,
    step_batches,
    throughput,
)
from gradwire.training.strategies.registry import strategy_of
from gradwire.units import counted, figures, format_seconds, format_size

_WINDOW = 5
# Beyond this many ranks, the table shows only the one that waits least and the one that waits most.
_MOST_RANKS = 4


def by_ranks(result: Result) -> dict[int, Ranking]:
    """Return the timed rows for each number of ranks, fastest first."""
    found: dict[int, Ranking] = {}
    for row in result.measurements:
        if row.status == "ok" and row.seconds:
            ranking = found.setdefault(row.ranks, Ranking(row.bytes, "", [], None))
            ranking.entries.append(Entry(name_of(row), row.seconds, row))
    for ranking in found.values():
        ranking.entries.sort(key=lambda entry: compared_seconds(entry.measurement))
    return dict(sorted(found.items()))


def unsynchronised(ranking: Ranking) -> Entry | None:
    """Returns the entry for the same ranks without synchronisation, if it was measured."""
    return next(
        (e for e in ranking.entries if strategy_of(e.measurement).is_unsynchronised_baseline), None
    )


def _named(ranking: Ranking, name: str) -> Entry | None:
    return next((entry for entry in ranking.entries if entry.name == name), None)


def _speed(entry: Entry, reference: Entry | None) -> str:
    if reference is None or strategy_of(entry.measurement).one_process:
        return ""
    return percent(compare(reference.measurement, entry.measurement).ratio)


def _speeds(found: dict[int, Ranking], batch: int | None) -> Table:
    fewest, scales = min(found), len(found) > 1
    steps = step_columns([entry.measurement for each in found.values() for entry in each.entries])
    titles = ["ranks", "strategy", *steps, "samples\na second", "of\nnone"]
    titles += [f"scaling\nfrom {fewest}"] * scales + ["optimizer\nstate", "peak\nmemory"]
    table = new_table(titles, left=2)
    for ranks, ranking in found.items():
        for index, entry in enumerate(ranking.entries):
            row, rate = entry.measurement, throughput(entry.measurement, batch)
            cells = ["" if index else str(ranks), entry.name]
            cells += [cell(entry) for cell in steps.values()]
            cells += [figures(rate) if rate else ""]
            cells += [_speed(entry, unsynchronised(ranking))]
            cells += [_speed(entry, _named(found[fewest], entry.name))] * scales
            cells += [
                format_size(max(each)) if each else ""
                for each in (row.optimizer_bytes, row.peak_bytes)
            ]
            table.add_row(*map(Text, cells))
        table.add_section()
    return table


def _parts(ranking: Ranking) -> Table:
    titles = ["data", "compute", "exposed\ntransfer", "waiting\nfor others", "optimizer", "in all"]
    titles.append("all transfer,\non its own")
    table = new_table(["strategy", "rank", *titles], left=1)
    for entry in ranking.entries:
        ranks = [*enumerate(entry.measurement.parts)]
        if len(ranks) > _MOST_RANKS:
            ranks = sorted(ranks, key=lambda each: each[1].get("waiting", 0))[:: len(ranks) - 1]
        for index, (rank, parts) in enumerate(ranks):
            times = [format_seconds(parts[part]) if parts.get(part) else "-" for part in PARTS]
            times.append(format_seconds(sum(parts.values())))
            whole = entry.measurement.exchange_seconds
            times.append(format_seconds(whole) if whole and not index else "")
            table.add_row(*map(Text, ["" if index else entry.name, str(rank), *times]))
    return table


def _peak_throughput(row: Measurement, batch: int) -> float | None:
    """Return the samples a second in the best few steps in a row, all of one launch."""
    used, rates = iter(samples_per_step(row, batch)), []
    for launch in row.samples:
        seconds = [step for turn in launch for step in turn]
        samples = [*islice(used, len(seconds))]
        rates += [
            sum(samples[at : at + _WINDOW]) / sum(seconds[at : at + _WINDOW])
            for at in range(len(seconds) - _WINDOW + 1)
        ]
    return max(rates, default=None)


def _throughput(entry: Entry, batch: int) -> Iterator[str]:
    row = entry.measurement
    overall = throughput(row, batch)
    assert overall
    yield f"Throughput: {figures(overall)} samples a second, over all timed steps"
    if not batches_vary(row):  # or the median step might be that of any batch
        median = row.ranks * (mean_batch(row) or batch) / entry.seconds.median
        yield f"Median throughput: {figures(median)} samples a second"
    if peak := _peak_throughput(row, batch):
        yield f"Peak throughput: {figures(peak)}, in the best {_WINDOW} steps, which flatters it"


def _batch(found: dict[int, Ranking], result: Result) -> tuple[int | None, str]:
    """Return one rank's batch size on the most ranks, and its description for the heading."""
    row = found[max(found)].entries[0].measurement if found else result.measurements[0]
    if not (mean := mean_batch(row)):
        batch = settings_of(row).batch_size or result.workload.get("batch_size")
        return batch, f"batch {batch} per rank" if batch else ""
    text = f"batch {round(mean)} per rank"
    if batches_vary(row):
        sizes = [size for step in step_batches(row) for size in step]
        text += f" on average, from {min(sizes)} to {max(sizes)}"
    return math.ceil(mean), text


def render_train(result: Result) -> list[Text | Table]:
    found, settings = by_ranks(result), settings_of(result.measurements[0])
    batch, batch_text = _batch(found, result)
    about = [
        counted(count, "parameter") if (count := result.workload.get("parameters")) else "",
        {"synthetic": "synthetic data", "own": "its own data"}.get(settings.data),
        batch_text,
    ]
    subject = ": ".join(filter(None, [settings.model, ", ".join(filter(None, about))]))
    heading = f"Training {subject}\n{where(result)}\n"
    parts: list[Text | Table] = [Text(heading)]
    if not found:
        return [*parts, *notes(result, [])]
    most = found[max(found)]
    parts += [_speeds(found, batch), Text()]
    if any(entry.measurement.parts for entry in most.entries):
        parts += [
            Text(f"Further steps on {counted(max(found), 'rank')}, taken apart:"),
            _parts(most),
            Text(),
        ]
    closing = verdict(rankings([entry.measurement for entry in most.entries]))
    if len(most.rivals) == 1 and batch:
        closing = "\n".join(_throughput(most.rivals[0], batch))
    return [*parts, *notes(result, []), Text(closing, style="bold")]


REPORT = ReportSpec(
    kind="train",
    tables=render_train,
    charts=training_charts,
    chart_title="Training",
    findings=training_findings,
    accepts=lambda settings: settings.strategy,
)
