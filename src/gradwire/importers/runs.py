"""What every importer comes down to, and how that becomes a result."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import msgspec

from gradwire.results.environment import Job
from gradwire.results.schema import Interval, Measurement, Result
from gradwire.units import counted, printable

# A size or count that fits a result, and a number that may be in exponent form.
WHOLE = r"[0-9]{1,18}"
NUMBER = r"[0-9]{1,18}(?:\.[0-9]{0,18})?(?:[eE][+-]?[0-9]{1,2})?"
# Notes are repeated under every run's table, so a log must not be able to make any number.
_MOST_NOTES = 10


class Row(NamedTuple):
    size: int
    seconds: float
    settings: tuple[tuple[str, str], ...] = ()
    # What was wrong with the values, if anything.
    fault: str | None = None

    @property
    def usable(self) -> bool:
        return 0 < self.size < 2**62 and 1e-12 <= self.seconds <= 1e9


@dataclass
class Run:
    """One table."""

    tool: str
    backend: str
    benchmark: str
    ranks: int
    # 0 if unknown.
    hosts: int
    rows: list[Row]
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Log:
    runs: list[Run] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    # Rows of size 0, and those that cannot be read.
    empty: int = 0
    broken: int = 0
    # A sentence for each run that crashed or hung.
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def accepts(self, row: Row) -> bool:
        """Whether the row can be imported. One that cannot is counted as dropped."""
        if not row.usable:
            self.broken += bool(row.size)
            self.empty += not row.size
        return row.usable

    def leave_out(self, test: str) -> None:
        """Notes that a benchmark is not imported."""
        self.notes.append(f"Left out {printable(test[:100])}, which has no counterpart here.")


def _measurements(run: Run, number: int) -> list[Measurement]:
    repeats: dict[tuple[Any, ...], list[Row]] = {}
    for row in run.rows:
        repeats.setdefault((row.size, row.settings), []).append(row)
    found = []
    for (size, own), rows in repeats.items():
        fault = next((row.fault for row in rows if row.fault), None)
        times = [row.seconds for row in rows]
        settings = {"tool": run.tool, "buffers": "ordinary", **dict(own), **run.settings}
        found.append(
            Measurement(
                benchmark=run.benchmark,
                backend=run.backend,
                ranks=run.ranks,
                hosts=run.hosts,
                bytes=size,
                settings=settings | ({"run": number} if number > 1 else {}),
                status="failed" if fault else "ok",
                reason=fault,
                seconds=None if fault else Interval(median(times)),
                statistic="mean_rank",
                samples=[] if fault else [[[time] for time in times]],
            )
        )
    return found


def _first_few(sentences: list[str], kind: str) -> list[str]:
    distinct = [*dict.fromkeys(sentences)]
    if len(distinct) <= _MOST_NOTES:
        return distinct
    return [*distinct[:_MOST_NOTES], f"{counted(len(distinct) - _MOST_NOTES, kind)} not shown."]


def as_result(log: Log) -> Result:
    """Returns a result with a measurement for each run, size, type and placement."""
    rows: list[Measurement] = []
    # Counted among their like, so that a run matches its twin in a log that has others too.
    seen: Counter[tuple[str, str, int, int]] = Counter()
    for run in (run for run in log.runs if run.rows):
        seen[kind := (run.backend, run.benchmark, run.ranks, run.hosts)] += 1
        rows += _measurements(run, seen[kind])
    notes = _first_few(log.notes, "more note")
    why = [f"{log.empty} of size 0"] * bool(log.empty)
    why += [f"{log.broken} cut short, broken up by other output or untimed"] * bool(log.broken)
    if why:
        notes.insert(0, f"Dropped {counted(log.empty + log.broken, 'row')}: {'; '.join(why)}.")
    hosts = [*dict.fromkeys(host for job in log.jobs for host in job.hosts)]
    workload = {"notes": notes}
    if log.failures:
        workload["failures"] = _first_few(log.failures, "more failure")
    return Result(
        complete=not log.failures,
        environment={"hosts": hosts, "jobs": msgspec.to_builtins(log.jobs)},
        workload=workload,
        measurements=rows,
    )
