"""A training result as tables and sentences."""

from collections.abc import Iterator

from rich.table import Table
from rich.text import Text

from gradwire.analysis.standings import Entry, Standing, name_of, standings
from gradwire.report.notes import notes
from gradwire.report.tables import interval, new_table, percent, where
from gradwire.report.verdict import verdict
from gradwire.results.schema import PARTS, Result
from gradwire.units import counted, figures, format_seconds, format_size

_WINDOW = 5
# Beyond this many ranks, the table shows only the one that waits least and the one that waits most.
_MOST_RANKS = 4


def by_ranks(result: Result) -> dict[int, Standing]:
    found: dict[int, Standing] = {}
    for row in sorted(
        result.measurements, key=lambda row: row.seconds.median if row.seconds else 0
    ):
        if row.status == "ok" and row.seconds:
            standing = found.setdefault(row.ranks, Standing(row.bytes, "", [], None))
            standing.entries.append(Entry(name_of(row), row.seconds, row))
    return dict(sorted(found.items()))


def _named(standing: Standing, name: str) -> Entry | None:
    return next((entry for entry in standing.entries if entry.name == name), None)


def _speed(entry: Entry, reference: Entry | None) -> str:
    comparable = reference and entry.name != "single"
    return (
        percent(reference.seconds.median / entry.seconds.median) if reference and comparable else ""
    )


def _speeds(found: dict[int, Standing], batch: int | None) -> Table:
    fewest, scales = min(found), len(found) > 1
    titles = ["ranks", "strategy", "step", "95%\ninterval", "samples\na second", "of\nnone"]
    titles += [f"scaling\nfrom {fewest}"] * scales + ["optimizer\nstate", "peak\nmemory"]
    table = new_table(titles, left=2)
    for ranks, standing in found.items():
        for index, entry in enumerate(standing.entries):
            row, step = entry.measurement, entry.seconds.median
            cells = ["" if index else str(ranks), entry.name, format_seconds(step), interval(entry)]
            cells += [figures(ranks * batch / step) if batch else ""]
            cells += [_speed(entry, _named(standing, "none"))]
            cells += [_speed(entry, _named(found[fewest], entry.name))] * scales
            cells += [
                format_size(max(each)) if each else ""
                for each in (row.optimizer_bytes, row.peak_bytes)
            ]
            table.add_row(*map(Text, cells))
        table.add_section()
    return table


def _parts(standing: Standing) -> Table:
    titles = ["data", "compute", "exposed\ntransfer", "waiting\nfor others", "optimizer", "in all"]
    titles.append("all transfer,\non its own")
    table = new_table(["strategy", "rank", *titles], left=1)
    for entry in standing.entries:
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


def _throughput(entry: Entry, batch: int) -> Iterator[str]:
    row = entry.measurement
    yield f"Median throughput: {figures(row.ranks * batch / entry.seconds.median)} samples a second"
    windows = [
        sum(steps[at : at + _WINDOW])
        for steps in ([step for turn in launch for step in turn] for launch in row.samples)
        for at in range(len(steps) - _WINDOW + 1)
    ]
    if windows:
        peak = figures(_WINDOW * row.ranks * batch / min(windows))
        yield f"Peak throughput: {peak}, in the best {_WINDOW} steps, which flatters it"


def render_train(result: Result) -> list[Text | Table]:
    found, settings = by_ranks(result), result.measurements[0].settings
    batch = settings.get("batch_size") or result.workload.get("batch_size")
    about = [
        counted(count, "parameter") if (count := result.workload.get("parameters")) else "",
        {"synthetic": "synthetic data", "own": "its own data"}.get(settings.get("data", "")),
        batch and f"batch {batch} per rank",
    ]
    subject = ": ".join(filter(None, [settings.get("model"), ", ".join(filter(None, about))]))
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
    closing = verdict(standings([entry.measurement for entry in most.entries]))
    if len(most.rivals) == 1 and batch:
        closing = "\n".join(_throughput(most.rivals[0], batch))
    return [*parts, *notes(result, []), Text(closing, style="bold")]
