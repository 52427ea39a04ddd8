"""Lists the report of every kind of row that a result file can hold, and shows a result."""

import pkgutil
from pathlib import Path

from gradwire.benchmarks.registry import BENCHMARKS
from gradwire.importers.report import REPORT as IMPORTED
from gradwire.predict.report import REPORT as PREDICTED
from gradwire.render.findings import all_findings
from gradwire.render.spec import ReportSpec
from gradwire.render.terminal import render, show
from gradwire.results.schema import Result
from gradwire.system.files import save_json

REPORTS: list[ReportSpec] = [
    *(pkgutil.resolve_name(spec.report) for spec in BENCHMARKS if spec.report),
    IMPORTED,
    PREDICTED,
]


def save_and_show(result: Result, out: Path | None) -> None:
    """Writes the result with its findings to `out`, if there is one, and prints its tables."""
    if out:
        result.findings = all_findings(result, REPORTS)
        save_json(result, out)
    show(render(result, REPORTS))
