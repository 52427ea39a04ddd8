"""Lists the report of every kind of row that a result file can hold."""

import pkgutil

from gradwire.benchmarks.registry import BENCHMARKS
from gradwire.importers.report import REPORT as IMPORTED
from gradwire.predict.report import REPORT as PREDICTED
from gradwire.render.spec import ReportSpec

REPORTS: list[ReportSpec] = [
    *(pkgutil.resolve_name(spec.report) for spec in BENCHMARKS if spec.report),
    IMPORTED,
    PREDICTED,
]
