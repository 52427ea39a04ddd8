"""Saves one host's latest steps to a file, and merges such files into the whole job's result."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gradwire.errors import UsageError
from gradwire.results.environment import Environment
from gradwire.results.schema import Result
from gradwire.system.files import read_versioned
from gradwire.tracing.trace import StepTrace
from gradwire.units import printable
from gradwire.watch.attempt import Attempt
from gradwire.watch.collector import Collector
from gradwire.watch.hangs import diagnose
from gradwire.watch.messages import Report

FORMAT = 1
SUFFIX = ".records.json"
_FIX = f"give the files named *{SUFFIX} that `gradwire watch` left on each host"
_MOST_RANKS = 10**6


class Records(msgspec.Struct, kw_only=True):
    """Holds the latest state and steps of one host's ranks."""

    format: int = FORMAT
    complete: bool
    environment: dict[str, Any]
    # For how long the job had made no progress, if this host saw it hang.
    stalled_seconds: float | None = None
    reports: list[Report]


def records_path(out: Path, ranks: set[int]) -> Path:
    """Returns the file beside `out`. It has a rank in its name, as hosts may share a disk."""
    return out.with_name(f"{out.stem}.rank{min(ranks)}{SUFFIX}")


def reports_of(attempt: Attempt, ranks: set[int]) -> list[Report]:
    """Returns each of these ranks' latest report, with all of its recent steps."""
    steps: defaultdict[int, list[StepTrace]] = defaultdict(list)
    for trace in attempt.recent:
        steps[trace.rank].append(trace)
    return [replace(attempt.latest[rank], steps=steps[rank]) for rank in sorted(ranks)]


def _load(path: Path) -> Records:
    content = read_versioned(path, FORMAT, "file of records", _FIX)
    try:
        records = msgspec.convert(content, Records)
        msgspec.convert(records.environment, Environment)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is not valid: {printable(str(error))}; {_FIX}") from None
    processes = [report.process for report in records.reports]
    if not processes or not all(each.rank < each.world_size <= _MOST_RANKS for each in processes):
        raise UsageError(f"{path} has no ranks, or ranks that no job can have; {_FIX}")
    return records


def merge_records(paths: list[Path]) -> Result:
    """Returns the result of the steps that are in all of these hosts' records."""
    files = {path: _load(path) for path in paths}
    reports: dict[int, tuple[Path, Report]] = {}
    for path, records in files.items():
        for report in records.reports:
            other_path, other = next(iter(reports.values()), (path, report))
            other_path, other = reports.get(report.process.rank, (other_path, other))
            a, b = report.process, other.process
            if (a.world_size, a.restarts) != (b.world_size, b.restarts) or (
                a.rank == b.rank and a.id != b.id
            ):
                raise UsageError(
                    f"{other_path} and {path} are of different runs; give those of one"
                )
            reports[a.rank] = path, report
    collector = Collector(next(iter(files.values())).environment)
    ranks = [report for _, report in reports.values()]
    first = max((report.steps[0].step for report in ranks if report.steps), default=0)
    # The ranks take turns, as they did in the run, so that no step is analysed without one of them.
    steps = [(trace, report) for report in ranks for trace in report.steps if trace.step >= first]
    for report in ranks:
        collector.add(replace(report, steps=[]))
    for trace, report in sorted(steps, key=lambda each: each[0].step):
        collector.add(replace(report, steps=[trace]))
    attempt = collector.attempt
    assert attempt
    attempt.analyse(without_absent=True)
    complete = all(records.complete for records in files.values())
    stalled = max(records.stalled_seconds or 0 for records in files.values())
    found = diagnose(attempt, stalled)
    attempt.stall = found if stalled or (found.is_mismatch and not complete) else None
    return collector.result(complete)
