"""Holds the runs that the readers find in a log, and turns them into a result."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import msgspec

from gradwire.results.environment import LoggedJob
from gradwire.results.schema import Interval, Measurement, Result
from gradwire.units import counted, printable

# A size or count that fits a result, and a number that may be in exponent form.
INT = r"[0-9]{1,18}"
NUMBER = r"[0-9]{1,18}(?:\.[0-9]{0,18})?(?:[eE][+-]?[0-9]{1,2})?"
# Notes are repeated under every run's table, so their number has to be bounded.
_MOST_NOTES = 10
_BROKEN = "cut short, broken up by other output or untimed"


class Row(NamedTuple):
    """Holds one timing of one message size."""

    size: int
    seconds: float
    settings: tuple[tuple[str, str], ...] = ()
    # What was wrong with the values, if anything.
    fault: str | None = None

    @property
    def usable(self) -> bool:
        """Returns whether the size and the time are in the range that a result can hold."""
        return 0 < self.size < 2**62 and 1e-12 <= self.seconds <= 1e9


@dataclass
class Run:
    """Holds one table of a log: one benchmark on one set of ranks."""

    tool: str
    backend: str
    benchmark: str
    ranks: int
    # This is 0 if the number is unknown.
    hosts: int
    rows: list[Row]
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Log:
    """Collects what the readers find in the log called `name`."""

    name: str
    # The user's --ranks and --hosts, which apply to the runs that do not give their own.
    ranks: int | None
    hosts: int | None
    runs: list[Run] = field(default_factory=list)
    jobs: list[LoggedJob] = field(default_factory=list)
    # These count the dropped rows: those of size 0, and those that cannot be read.
    empty: int = 0
    broken: int = 0
    # A sentence for each run that crashed or hung.
    failures: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def accepts(self, row: Row) -> bool:
        """Returns whether the row can be imported, and counts it as dropped if it cannot."""
        if not row.usable:
            self.broken += bool(row.size)
            self.empty += not row.size
        return row.usable

    def leave_out(self, test: str) -> None:
        """Notes that a benchmark is not imported."""
        self.notes.append(f"Left out {printable(test[:100])}, which cannot be imported.")


def _measurements(run: Run, number: int) -> list[Measurement]:
    """Returns a run's measurements, with repeated rows as samples. `number` counts from 1."""
    repeats: dict[tuple[Any, ...], list[Row]] = {}
    for row in run.rows:
        repeats.setdefault((row.size, row.settings), []).append(row)
    measurements = []
    for (size, row_settings), rows in repeats.items():
        fault = next((row.fault for row in rows if row.fault), None)
        times = [row.seconds for row in rows]
        settings = {"tool": run.tool, "buffers": "ordinary", **dict(row_settings), **run.settings}
        measurements.append(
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
    return measurements


def _first_few(sentences: list[str], kind: str) -> list[str]:
    """Returns the first few distinct sentences, and one that counts the rest as `kind`."""
    distinct = [*dict.fromkeys(sentences)]
    if len(distinct) <= _MOST_NOTES:
        return distinct
    return [*distinct[:_MOST_NOTES], f"{counted(len(distinct) - _MOST_NOTES, kind)} not shown."]


def as_result(log: Log) -> Result:
    """Returns a result with a measurement for each run, size, type and placement."""
    rows: list[Measurement] = []
    # Runs are numbered within their kind, so that a run still matches the same run of another log
    # when one of the logs has other kinds of run too.
    seen: Counter[tuple[str, str, int, int]] = Counter()
    for run in (run for run in log.runs if run.rows):
        seen[kind := (run.backend, run.benchmark, run.ranks, run.hosts)] += 1
        rows += _measurements(run, seen[kind])
    notes = _first_few(log.notes, "more note")
    dropped = {"of size 0": log.empty, _BROKEN: log.broken}
    if reasons := "; ".join(f"{count} {reason}" for reason, count in dropped.items() if count):
        notes.insert(0, f"Dropped {counted(log.empty + log.broken, 'row')}: {reasons}.")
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
