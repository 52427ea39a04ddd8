"""Formats results as CSV, with one line for each measurement."""

import csv
import io
import json
from typing import Any

from msgspec.structs import asdict

from gradwire.comm.algorithms.traffic import bus_factor
from gradwire.results.ranking import mean_parts
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import measures_bandwidth
from gradwire.results.throughput import is_compared_by_mean, mean_step

# A spreadsheet takes text that starts with one of these for a formula, and runs it.
_FORMULA_STARTS = ("=", "+", "-", "@")
_OPTIONAL = (
    "first_call_seconds", "relative_error", "link_bytes", "exchange_seconds", "optimizer_bytes",
    "peak_bytes", "ddp_options",
)  # fmt: skip


def _cell(value: object) -> object:
    """Returns a value as a cell: a list or a dictionary as JSON, and a formula as quoted text."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _line(file: str, complete: bool, row: Measurement) -> dict[str, Any]:
    """Returns one measurement's values by column."""
    line: dict[str, Any] = {"file": file, "complete": complete}
    fields = ("benchmark", "backend", "ranks", "hosts", "bytes", "status", "reason", "statistic")
    line |= {name: getattr(row, name) for name in (*fields, "predicted")}
    line |= {f"{end}_seconds": getattr(row.seconds, end, None) for end in ("median", "low", "high")}
    if row.seconds and measures_bandwidth(row):
        rate = row.bytes / row.seconds.median
        line["bytes_per_second"] = rate
        line["bus_bytes_per_second"] = rate * bus_factor(row.ranks, row.benchmark)
    if row.seconds and is_compared_by_mean(row):
        line["mean_seconds"] = mean_step(row)
    if row.parts:
        line |= {f"{part}_seconds": seconds for part, seconds in mean_parts(row).items()}
    if row.prediction:
        line |= asdict(row.prediction)
    line |= {name: value for name in _OPTIONAL if (value := getattr(row, name)) not in (None, [])}
    return line | {f"settings.{name}": value for name, value in row.settings.items()}


def as_csv(results: dict[str, Result]) -> str:
    """Returns the CSV of `results`, which are keyed by file name, with the settings last."""
    lines = [
        _line(file, result.complete, row)
        for file, result in results.items()
        for row in result.measurements
    ]
    titles = [*dict.fromkeys(title for line in lines for title in line)] or ["file"]
    titles.sort(key=lambda title: title.startswith("settings."))
    text = io.StringIO()
    writer = csv.DictWriter(text, titles)
    writer.writeheader()
    writer.writerows({title: _cell(value) for title, value in line.items()} for line in lines)
    return text.getvalue()
