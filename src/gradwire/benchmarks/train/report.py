"""Shows a training result as tables and sentences."""

import math
from collections.abc import Iterator
from itertools import islice

from rich.table import Table
from rich.text import Text

from gradwire.benchmarks.tables import Cells, ranking_table, rankings_by
from gradwire.benchmarks.train.charts import training_charts
from gradwire.benchmarks.train.findings import training_findings
from gradwire.render.notes import notes
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, percent, step_columns, where
from gradwire.render.verdict import verdict
from gradwire.results.comparison import compare
from gradwire.results.ranking import Entry, Ranking, rankings
from gradwire.results.schema import PARTS, Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.results.throughput import (
    batches_vary,
    mean_batch,
    samples_per_step,
    step_batches,
    throughput,
)
from gradwire.training.strategies.registry import is_lossy, strategy_of
from gradwire.units import counted, figures, format_seconds, format_size, listed

# The number of consecutive steps over which the peak throughput is taken.
_WINDOW = 5
# Beyond this many ranks, the table shows only the one that waits least and the one that waits most.
_MOST_RANKS = 4


def by_ranks(result: Result) -> dict[int, Ranking]:
    """Returns the timed rows for each number of ranks, fastest first."""
    return dict(sorted(rankings_by(result.measurements, lambda row: row.ranks).items()))


def unsynchronised(ranking: Ranking) -> Entry | None:
    """Returns the entry for the same ranks without synchronisation, if it was measured."""
    return next(
        (e for e in ranking.entries if strategy_of(e.measurement).is_unsynchronised_baseline), None
    )


def _speed(entry: Entry, reference: Entry | None) -> str:
    if reference is None or strategy_of(entry.measurement).one_process:
        return ""
    return percent(compare(reference.measurement, entry.measurement).ratio)


def _speed_table(found: dict[int, Ranking], batch: int | None) -> Table:
    """Returns each strategy's step time, throughput and memory, for each number of ranks."""
    fewest = min(found)
    on_fewest = {entry.name: entry for entry in found[fewest].entries}
    scaling = "speed\nvs " + counted(fewest, "rank").replace(" ", "\n")
    steps = step_columns([entry.measurement for each in found.values() for entry in each.entries])

    def cells(entry: Entry, ranking: Ranking) -> Cells:
        row, rate = entry.measurement, throughput(entry.measurement, batch)
        return {
            "strategy": entry.name,
            **{title: cell(entry) for title, cell in steps.items()},
            "samples\nper\nsecond": figures(rate) if rate else "",
            "speed\nvs no\nsync": _speed(entry, unsynchronised(ranking)),
            **({scaling: _speed(entry, on_fewest.get(entry.name))} if len(found) > 1 else {}),
            "optimizer\nstate": _largest_size(row.optimizer_bytes),
            "peak\nmemory": _largest_size(row.peak_bytes),
        }

    return ranking_table("ranks", [(str(ranks), each) for ranks, each in found.items()], cells)


def _largest_size(by_rank: list[int]) -> str:
    return format_size(max(by_rank)) if by_rank else ""


def _breakdown_table(ranking: Ranking) -> Table:
    """Returns how each rank's step divides into `PARTS`, for each strategy."""
    titles = ["data", "compute", "exposed\ntransfer", "waiting\nfor others", "optimizer", "total"]
    table = new_table(["strategy", "rank", *titles, "transfer\nwithout\noverlap"], left=1)
    for entry in ranking.entries:
        ranks = [*enumerate(entry.measurement.parts)]
        if len(ranks) > _MOST_RANKS:
            ranks = sorted(ranks, key=lambda each: each[1].get("waiting", 0))[:: len(ranks) - 1]
        for index, (rank, parts) in enumerate(ranks):
            times = [format_seconds(parts[part]) if parts.get(part) else "-" for part in PARTS]
            times.append(format_seconds(sum(parts.values())))
            whole = entry.measurement.exchange_seconds
            times.append(format_seconds(whole) if whole and not index else "")
            add_row(table, ["" if index else entry.name, str(rank), *times])
    return table


def _peak_throughput(row: Measurement, batch: int) -> float | None:
    """Returns the samples a second in the best `_WINDOW` consecutive steps of any launch."""
    used, rates = iter(samples_per_step(row, batch)), []
    for launch in row.samples:
        seconds = [step for one_round in launch for step in one_round]
        samples = [*islice(used, len(seconds))]
        rates += [
            sum(samples[at : at + _WINDOW]) / sum(seconds[at : at + _WINDOW])
            for at in range(len(seconds) - _WINDOW + 1)
        ]
    return max(rates, default=None)


def _throughput_lines(entry: Entry, batch: int) -> Iterator[str]:
    row = entry.measurement
    overall = throughput(row, batch)
    assert overall
    yield f"Throughput: {figures(overall)} samples a second, over all timed steps"
    if not batches_vary(row):  # or the median step might be that of any batch
        per_rank = mean_batch(row) or batch * (settings_of(row).accumulate or 1)
        median = row.ranks * per_rank / entry.seconds.median
        yield f"Median throughput: {figures(median)} samples a second"
    if peak := _peak_throughput(row, batch):
        yield f"Peak throughput: {figures(peak)}, over only the best {_WINDOW} steps in a row"


def _batch(found: dict[int, Ranking], result: Result) -> tuple[int | None, str]:
    """Returns one rank's batch size on the most ranks, and its description for the heading."""
    row = found[max(found)].entries[0].measurement if found else result.measurements[0]
    if not (mean := mean_batch(row)):
        batch = settings_of(row).batch_size or result.workload.get("batch_size")
        return batch, f"batch {batch} per rank" if batch else ""
    count = settings_of(row).accumulate or 1  # a step's sizes are those of all its micro-batches
    text = f"batch {round(mean / count)} per rank"
    if batches_vary(row):
        sizes = [round(size / count) for step in step_batches(row) for size in step]
        text += f" on average, from {min(sizes)} to {max(sizes)}"
    return math.ceil(mean / count), text


def render_train(result: Result) -> list[Part]:
    """Returns the step times, their breakdown, the notes, and which strategy was fastest."""
    found, settings = by_ranks(result), settings_of(result.measurements[0])
    batch, batch_text = _batch(found, result)
    about = [
        counted(count, "parameter") if (count := result.workload.get("parameters")) else "",
        {"synthetic": "synthetic data", "own": "its own data"}.get(settings.data),
        settings.dtype,
        f"{settings.seq_len:,} tokens a sample" * bool(settings.seq_len),
        batch_text,
        f"{settings.accumulate} micro-batches a step" * bool(settings.accumulate),
    ]
    subject = ": ".join(filter(None, [settings.model, ", ".join(filter(None, about))]))
    parts: list[Part] = [Text(f"Training {subject}\n{where(result)}\n")]
    if not found:
        return [*parts, *notes(result, [])]
    most = found[max(found)]
    parts += [_speed_table(found, batch), Text()]
    if len(found) > 1:
        base = counted(min(found), "rank")
        parts.append(Text(f"Speed vs {base} is the speed of each rank: the scaling efficiency."))
    if baseline := unsynchronised(most):
        parts.append(Text(f"{baseline.name}: the same step without synchronisation (no sync).\n"))
    if any(entry.measurement.parts for entry in most.entries):
        title = f"Where the time goes on {counted(max(found), 'rank')}, from a few extra steps:"
        legend = "Exposed transfer is the communication that does not overlap with compute."
        parts += [Text(title), _breakdown_table(most), Text(), Text(legend)]
    rows = [entry.measurement for entry in most.entries]
    if any(settings_of(row).sync_every for row in rows):
        parts.append(Text("A step of diloco is the mean over a whole period, with its outer step."))
    if lossy := [entry.name for entry in most.entries if is_lossy(entry.measurement)]:
        parts.append(Text(f"Lossy, and so not the same training as the rest: {listed(lossy)}."))
    closing = verdict(rankings([row for row in rows if not strategy_of(row).lossy]))
    if len(most.competitors) == 1 and batch:
        closing = "\n".join(_throughput_lines(most.competitors[0], batch))
    return [*parts, *notes(result, []), Text(closing, style="bold")]


REPORT = ReportSpec(
    kind="train",
    tables=render_train,
    charts=training_charts,
    chart_title="Training",
    findings=training_findings,
    accepts=lambda settings: settings.strategy,
)
