"""What nccl-tests' text and JSON have in common: who ran, and which collective."""

import re
from typing import NamedTuple

from gradwire.errors import UsageError
from gradwire.plan.traffic import bus_factor
from gradwire.results.facts import Job
from gradwire.results.importing.runs import Log, Row, Run
from gradwire.units import printable

_PROGRAMS = {
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    **{name: name for name in ("reduce_scatter", "broadcast", "reduce", "alltoall", "sendrecv")},
    **{name: name for name in ("gather", "scatter", "hypercube")},
}
_PROGRAM = re.compile(rf"\b({'|'.join(_PROGRAMS)})_perf")
_TYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}


class Device(NamedTuple):
    rank: int
    group: int
    host: str


class Hint(NamedTuple):
    """What a row shows of a collective that the log does not name."""

    algbw: float
    busbw: float
    reduces: bool
    rooted: bool


def program_in(text: str) -> str | None:
    found = _PROGRAM.search(text)
    return _PROGRAMS[found[1]] if found else None


def row_settings(dtype: str, op: str, placement: str) -> tuple[tuple[str, str], ...]:
    found = {"dtype": printable(_TYPES.get(dtype, dtype)), "placement": placement}
    return (*found.items(), *[("op", printable(op))] * (op not in ("", "none")))


def _misfit(hint: Hint, collective: str, ranks: int) -> float:
    """How far the printed busbw is from that of these ranks. 0 with too few digits to tell."""
    return (
        abs(hint.busbw / hint.algbw / (bus_factor(ranks, collective) or 1) - 1)
        if hint.algbw >= 1 and ranks > 1
        else 0
    )


def _guess(hint: Hint, ranks: int) -> str:
    if hint.rooted:
        names = ["reduce"] if hint.reduces else ["broadcast", "scatter"]
    else:
        names = ["allreduce", "reduce_scatter"] if hint.reduces else ["allgather"]
    return min([*names, "sendrecv"], key=lambda name: _misfit(hint, name, ranks))


def _jobs(devices: list[Device]) -> list[list[Device]]:
    """Programs built without MPI each count from rank 0, and may print at the same time."""
    devices = [*dict.fromkeys(devices)]
    if len({(each.rank, each.group) for each in devices}) == len(devices):
        return [devices] if devices else []
    by_host: dict[str, list[Device]] = {}
    for each in devices:
        by_host.setdefault(each.host, []).append(each)
    if all(any(each.rank == 0 for each in own) for own in by_host.values()):
        return [*by_host.values()]
    # An earlier run ended before its first row.
    return [devices[max((i for i, each in enumerate(devices) if each.rank == 0), default=0) :]]


class Table:
    """One run, as it is being read."""

    def __init__(self) -> None:
        self.tool = "nccl-tests"
        self.collective: str | None = None
        self.devices: list[Device] = []
        self.rows: list[Row] = []
        self.hint = Hint(0, 0, reduces=True, rooted=False)
        self.cpu_time = False
        self.transport = ""

    def add(self, rows: list[Row], hint: Hint, log: Log) -> None:
        """The groups of one printed row."""
        usable = [row for row in rows if row.usable]
        if usable:
            self.hint = hint if not self.rows or hint.algbw >= self.hint.algbw else self.hint
            self.rows += usable
        elif rows and rows[0].size == 0:
            log.empty += 1
        else:
            log.broken += 1

    def fail(self, suspects: list[int]) -> None:
        """The run's own check failed. If no row shows where, none of them can be trusted."""
        if not any(row.fault for row in self.rows):
            for index in suspects or range(len(self.rows)):
                self.rows[index] = self.rows[index]._replace(fault="the run's own check failed")

    def _fits(self, ranks: int) -> bool:
        return _misfit(self.hint, self.collective or _guess(self.hint, ranks), ranks) < 0.015

    def _is_whole(self, job: list[Device], listed: int, ranks: int | None) -> bool:
        """Whether the log lists all of a job's ranks. A paste may leave some out."""
        if ranks in (None, listed):
            if not ranks and sorted(each.rank for each in job) != [*range(len(job))]:
                raise UsageError("the log lacks some ranks' lines; give --ranks and --hosts")
            return True
        if ranks < listed or (self._fits(listed) and not self._fits(ranks)):
            raise UsageError(f"the log is of {listed} ranks, not {ranks}; leave out --ranks")
        return False

    def close(self, log: Log, ranks: int | None, hosts: int | None) -> None:
        jobs, settings = _jobs(self.devices), dict[str, object]()
        if self.rows and jobs:
            first = [each for each in jobs[-1] if each.group == jobs[-1][0].group]
            if (groups := len({each.group for each in jobs[-1]})) > 1:
                settings["groups"] = groups
            if len(jobs) > 1 or self._is_whole(jobs[-1], len(first), ranks):
                ranks, hosts = len(first), len({each.host for each in first})
            else:
                jobs = []
        if self.rows and ranks and not self._fits(ranks):
            jobs = []
            log.notes.append(
                f"The log's own busbw does not fit {ranks} ranks. If some ranks' lines were cut, "
                "give --ranks and --hosts."
            )
        for job in jobs:
            log.jobs.append(Job([*dict.fromkeys(printable(e.host) for e in job)], self.transport))
        if not self.rows:
            return
        if not ranks:
            raise UsageError("the log has no `# Rank` lines; give --ranks, and --hosts too")
        settings |= {"clock": "cpu"} if self.cpu_time else {}
        settings |= {} if self.collective else {"guessed": True}
        collective = self.collective or _guess(self.hint, ranks)
        backend = self.tool.removesuffix("-tests")
        log.runs.append(Run(self.tool, backend, collective, ranks, hosts or 0, self.rows, settings))
