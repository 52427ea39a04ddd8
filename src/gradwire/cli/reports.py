"""Lists the report of every kind of row that a result file can hold, and shows a result."""

import pkgutil
from pathlib import Path

from gradwire.benchmarks.allreduce.report import OTHER_OPS_REPORT
from gradwire.benchmarks.registry import BENCHMARKS
from gradwire.benchmarks.tune.job_report import REPORT as JOB_TUNING
from gradwire.importers.nccl_info.report import REPORT as NCCL_LOG
from gradwire.importers.report import REPORT as IMPORTED
from gradwire.predict.replay_report import REPORT as REPLAYED
from gradwire.predict.report import REPORT as PREDICTED
from gradwire.render.findings import all_findings
from gradwire.render.spec import ReportSpec
from gradwire.render.terminal import render, show
from gradwire.results.loading import for_display
from gradwire.results.schema import Result
from gradwire.system.files import save_json
from gradwire.watch.report import REPORT as WATCHED

REPORTS: list[ReportSpec] = [
    *(pkgutil.resolve_name(spec.report) for spec in BENCHMARKS if spec.report),
    OTHER_OPS_REPORT,
    JOB_TUNING,
    IMPORTED,
    NCCL_LOG,
    WATCHED,
    PREDICTED,
    REPLAYED,
]


def save_and_show(result: Result, out: Path | None) -> None:
    """Writes the result with its findings to `out`, if there is one, and prints its tables."""
    shown = for_display(result) if result.job or "nccl" in result.environment else result
    if out:
        result.findings = all_findings(shown, REPORTS)
        save_json(result, out)
    show(render(shown, REPORTS))
