"""Every measurement as a line of CSV."""

import csv
import io
import json
from typing import Any

from gradwire.plan.traffic import bus_factor
from gradwire.results.schema import PARTS, Measurement, Result

# A spreadsheet takes text that starts so for a formula, and runs it.
_FORMULA = ("=", "+", "-", "@")


def _cell(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value)
    is_formula = isinstance(value, str) and value.lstrip().startswith(_FORMULA)
    return f"'{value}" if is_formula else value


def _line(file: str, row: Measurement) -> dict[str, Any]:
    line: dict[str, Any] = {"file": file}
    fields = ("benchmark", "backend", "ranks", "hosts", "bytes", "status", "reason", "statistic")
    line |= {name: getattr(row, name) for name in (*fields, "predicted")}
    line |= {f"{end}_seconds": getattr(row.seconds, end, None) for end in ("median", "low", "high")}
    # The others' time is mostly arithmetic, or latency.
    if row.seconds and row.benchmark not in ("train", "exchange", "matmul", "latency"):
        rate = row.bytes / row.seconds.median
        line["bytes_per_second"] = rate
        line["bus_bytes_per_second"] = rate * bus_factor(row.ranks, row.benchmark)
    for part in PARTS if row.parts else ():
        line[f"{part}_seconds"] = sum(each.get(part, 0) for each in row.parts) / len(row.parts)
    if row.prediction:
        line |= {name: getattr(row.prediction, name) for name in row.prediction.__struct_fields__}
    if row.exchange_seconds is not None:
        line["exchange_seconds"] = row.exchange_seconds
    return line | {f"settings.{name}": value for name, value in row.settings.items()}


def as_csv(results: dict[str, Result]) -> str:
    lines = [_line(file, row) for file, result in results.items() for row in result.measurements]
    titles = [*dict.fromkeys(title for line in lines for title in line)] or ["file"]
    titles.sort(key=lambda title: title.startswith("settings."))
    text = io.StringIO()
    writer = csv.DictWriter(text, titles)
    writer.writeheader()
    writer.writerows({title: _cell(value) for title, value in line.items()} for line in lines)
    return text.getvalue()
