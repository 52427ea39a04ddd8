"""Collects a result's findings: those that any result can have, and each benchmark's own."""

from collections.abc import Sequence

from gradwire.render.spec import ReportSpec, reported_sections
from gradwire.results.findings.cluster import cluster_findings
from gradwire.results.findings.machine import machine_findings
from gradwire.results.schema import Finding, Result


def findings(result: Result, reports: Sequence[ReportSpec]) -> list[Finding]:
    """Returns faults first, then where the time goes, then what may have distorted the figures."""
    found = cluster_findings(result)
    reported = reported_sections(result, reports)
    for section, report in sorted(reported, key=lambda each: each[0].kind != "links"):
        found += report.findings(section)
    return [*dict.fromkeys([*found, *machine_findings(result)])]


def all_findings(result: Result, reports: Sequence[ReportSpec]) -> list[Finding]:
    """Returns the findings, led by any about the run itself, which a terminal shows as notes."""
    about_run = []
    if failed := sum(row.status == "failed" for row in result.measurements):
        message = f"{failed} of {len(result.measurements)} cases FAILED."
        fix = "Each one's row gives the reason."
        about_run.append(Finding(id="failed-cases", severity="error", message=message, fix=fix))
    # An imported log or dump says in its own findings how its job ended.
    is_dump = result.job is not None and result.job.source == "flight-recorder"
    if not (result.complete or is_dump or "failures" in result.workload):
        message, fix = "The run did not finish.", "Run it again before you rely on its figures."
        about_run.append(Finding(id="incomplete-run", severity="error", message=message, fix=fix))
    return about_run + findings(result, reports)
