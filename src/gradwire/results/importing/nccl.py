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


def _guess(hint: Hint, ranks: int) -> str:
    if hint.rooted:
        return "reduce" if hint.reduces else "broadcast"
    if not hint.reduces:
        return "allgather"
    if hint.algbw < 0.1 or ranks == 1:  # too few digits are printed to tell
        return "allreduce"
    return min(
        ("allreduce", "reduce_scatter", "sendrecv"),
        key=lambda name: abs(hint.busbw / hint.algbw - bus_factor(ranks, name)),
    )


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

    def close(self, log: Log, ranks: int | None, hosts: int | None) -> None:
        jobs = _jobs(self.devices)
        names = [[*dict.fromkeys(printable(each.host) for each in job)] for job in jobs]
        log.jobs += [Job(each, self.transport) for each in names]
        if not self.rows:
            return
        settings: dict[str, object] = {"clock": "cpu"} if self.cpu_time else {}
        if jobs:
            first = [each for each in jobs[-1] if each.group == jobs[-1][0].group]
            if (groups := len({each.group for each in jobs[-1]})) > 1:
                settings["groups"] = groups
            # A paste may leave out some of the ranks' lines, so the user's word counts.
            if ranks and ranks < len(first):
                raise UsageError(f"the log lists {len(first)} ranks, not {ranks}; drop --ranks")
            numbers = sorted(each.rank for each in first)
            if not ranks and groups == 1 and numbers != [*range(len(first))]:
                raise UsageError("the log lacks some ranks' lines; give --ranks and --hosts")
            if ranks in (None, len(first)):
                ranks, hosts = len(first), len({each.host for each in first})
            else:
                del log.jobs[-len(jobs) :]
        if not ranks:
            raise UsageError("the log has no `# Rank` lines; give --ranks, and --hosts too")
        collective = self.collective or _guess(self.hint, ranks)
        if not self.collective:
            log.notes.append(
                f"The log does not name its collective; its columns suggest {collective}."
            )
        self._check_ranks(collective, ranks, log)
        backend = self.tool.removesuffix("-tests")
        log.runs.append(Run(self.tool, backend, collective, ranks, hosts or 0, self.rows, settings))

    def _check_ranks(self, collective: str, ranks: int, log: Log) -> None:
        algbw, busbw = self.hint[:2]
        if algbw >= 1 and abs(busbw - algbw * bus_factor(ranks, collective)) > 0.03 * max(busbw, 1):
            log.notes.append(
                f"The log's own busbw does not fit {collective} on {ranks} ranks. If some ranks' "
                "lines were cut, give --ranks and --hosts."
            )
