"""Shows predicted rows as a table."""

from itertools import groupby

from rich.text import Text

from gradwire.predict.findings import prediction_findings
from gradwire.render.scaling_chart import scaling_chart
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table, percent
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_rate, format_seconds, format_size, listed

_BEYOND = {"hosts": "more hosts", "ranks_per_host": "other ranks per host", "link": "another link"}


def _time(seconds: float | None) -> str:
    return format_seconds(seconds) if seconds and seconds > 1e-8 else "-"


def _cells(row: Measurement, with_compute: bool) -> list[str]:
    """Returns a row's cells, which without a compute time are only about the communication."""
    prediction, step = row.prediction, row.seconds.median if row.seconds else None
    assert prediction
    transfer, state = _time(row.exchange_seconds), format_size(prediction.state_bytes)
    if prediction.fits is False:
        return (
            ["does not fit", "", state]
            if not with_compute
            else ["does not fit", "", "", "", state, ""]
        )
    if not with_compute:
        return [transfer, _time(prediction.needed_compute_seconds), state]
    needed = prediction.break_even_bytes_per_second
    break_even = "" if row.hosts < 2 else format_rate(needed) if needed else "never"
    efficiency = percent(
        prediction.alone_seconds / step if step and prediction.alone_seconds else None
    )
    return [_time(step), efficiency, transfer, _time(prediction.exposed_seconds), state, break_even]


def _heading(result: Result) -> str:
    first = result.measurements[0]
    settings, prediction = settings_of(first), first.prediction
    about = f"{format_size(first.bytes)} of {(settings.dtype or 'float32')} gradients"
    device = "GPU" if settings.device == "cuda" else "CPU rank"
    lower = [f"{counted(first.ranks // max(first.hosts, 1), device)} on each host"]
    if (accumulate := (settings.accumulate or 1)) > 1:
        lower.append(f"{accumulate} micro-batches a step")
    if prediction and prediction.alone_seconds:
        lower.append(f"{format_seconds(prediction.alone_seconds)} a step with no communication")
    return f"Predicted for {settings.model}: {about}\n{', '.join(lower)}\n"


def render_prediction(result: Result) -> list[Part]:
    """Returns the heading, the table, and the assumptions behind it."""
    rows = result.measurements
    with_compute = rows[0].benchmark == "train"
    titles = ["transfer\na step", "compute for 90%\nefficiency", "state\nper rank"]
    if with_compute:
        titles = ["step", "scaling\nefficiency", "all\ntransfer", "exposed\ntransfer"]
        titles += ["state\nper rank", "faster than one\nhost if the link\nis at least"]
    table = new_table(["hosts", "strategy", *titles], left=2)
    beyond: dict[str, None] = {}
    for hosts, group in groupby(rows, lambda row: row.hosts):
        for index, row in enumerate(group):
            marks = row.prediction.extrapolated if row.prediction else []
            beyond |= dict.fromkeys(_BEYOND[mark] for mark in marks if mark in _BEYOND)
            settings = settings_of(row)
            every = settings.sync_every and f"every {settings.sync_every:,}"
            details = ", ".join(each for each in (settings.wire_dtype, every) if each)
            name = settings.strategy + f" ({details})" * bool(details) + " *" * bool(marks)
            add_row(table, ["" if index else f"{hosts:,}", name, *_cells(row, with_compute)])
        table.add_section()
    notes = [*result.workload.get("notes", [])]
    if beyond:
        notes.insert(0, f"* Extrapolated: {listed([*beyond])} than any result has measured.")
    if not with_compute:
        notes.append(
            "The compute is forward plus backward for one micro-batch. Give yours with "
            "--compute-ms, or --tokens-per-step and --peak-flops, for step times."
        )
    return [Text(_heading(result)), table, Text(), *map(Text, notes)]


REPORT = ReportSpec(
    kind="prediction",
    tables=render_prediction,
    charts=scaling_chart,
    chart_title="Training",
    findings=prediction_findings,
)
