"""What nccl-tests' text and JSON have in common: who ran, and which collective."""

import re
from typing import NamedTuple

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues, disagree, guess_collective
from gradwire.importers.runs import Log, Row, Run
from gradwire.results.environment import Job
from gradwire.units import DTYPE_BYTES, listed, printable

# By the name of the program, less its `_perf`.
COLLECTIVES = {
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    **{name: name for name in ("reduce_scatter", "broadcast", "reduce", "alltoall", "sendrecv")},
    **{name: name for name in ("gather", "scatter", "hypercube")},
}
# These are recognised so that they are not taken for another collective. The ranks of alltoallv
# send different amounts, and its builds differ in which amount they print.
_NOT_IMPORTED = ("alltoallv", "all_gatherv", "all_reduce_bias")
_PROGRAM = re.compile(rf"\b({'|'.join([*COLLECTIVES, *_NOT_IMPORTED])})_perf")
_ANNOUNCED = re.compile(r"Collective test starting: (?:\S*/)?(\w{1,60}?)_perf")
_TYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32"}
_MOST_COUNTS = 8


class Device(NamedTuple):
    rank: int
    group: int
    host: str


def program_in(text: str) -> str | None:
    """Returns the test that a line names, such as `all_reduce` for `./all_reduce_perf -e 8G`."""
    if "_perf" not in text:
        return None
    found = _PROGRAM.search(text) or _ANNOUNCED.search(text)
    return found[1] if found else None


def row_settings(dtype: str, op: str, placement: str) -> tuple[tuple[str, str], ...]:
    found = {"dtype": printable(_TYPES.get(dtype, dtype)), "placement": placement}
    return (*found.items(), *[("op", printable(op))] * (op not in ("", "none")))


def is_divided(size: int, count: int, dtype: str) -> bool:
    """Whether a row's count of elements is one rank's share of its size."""
    width = 1 if dtype.startswith(("f8", "fp8")) else DTYPE_BYTES.get(_TYPES.get(dtype, dtype))
    return width is not None and 0 < 2 * count * width <= size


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
        self.program: str | None = None
        self.devices: list[Device] = []
        self.rows: list[Row] = []
        self.cpu_time = False
        self.transport = ""
        self.crashed = False
        self.failed_its_check = False
        # The rows that the `error` column of older logs does not show to be exact.
        self.inexact: list[int] = []
        self._clues: list[Clues] = []

    def add(self, rows: list[Row], clues: Clues, log: Log) -> None:
        """Adds the out-of-place and in-place timings of one printed row."""
        usable = [row for row in rows if row.usable]
        if usable:
            self._clues.append(clues)
            self.rows += usable
        elif rows and rows[0].size == 0:
            log.empty += 1
        else:
            log.broken += 1

    def _mark_failed_rows(self) -> None:
        """If the run's own check failed and no row shows where, none of them can be trusted."""
        if self.failed_its_check and not any(row.fault for row in self.rows):
            for index in self.inexact or range(len(self.rows)):
                self.rows[index] = self.rows[index]._replace(fault="the run's own check failed")

    @property
    def _clearest(self) -> Clues:
        """The clues of the fastest row, which has the most digits."""
        return max(reversed(self._clues), key=lambda clues: clues.algbw)

    def _collective(self, ranks: int) -> str:
        if self.program:
            return COLLECTIVES[self.program]
        return guess_collective(self._clearest, ranks)

    def _fits(self, ranks: int) -> bool:
        return self._clearest.fits(self._collective(ranks), ranks)

    def _implied_ranks(self) -> str:
        """Says which rank counts the rows point to, as in `8 and 16 ranks`."""
        rows = self._clues if disagree(self._clues) else [self._clearest]
        distinct: list[Clues] = []
        for row in sorted(rows, key=lambda clues: -clues.algbw):
            is_new = all(disagree([row, other]) for other in distinct)
            if len(distinct) < _MOST_COUNTS and row.ratios and is_new:
                distinct.append(row)
        counts = sorted({count for row in distinct if (count := row.implied_ranks())})
        return f"{listed([*map(str, counts)])} ranks" if counts else "another collective"

    def _is_whole(self, job: list[Device], in_log: int, ranks: int | None) -> bool:
        """Whether the log lists all of a job's ranks. A paste may leave some out."""
        if ranks in (None, in_log):
            if not ranks and sorted(each.rank for each in job) != [*range(len(job))]:
                raise UsageError("the log lacks some ranks' lines; give --ranks and --hosts")
            return True
        if ranks < in_log or (self._fits(in_log) and not self._fits(ranks)):
            raise UsageError(f"the log is of {in_log} ranks, not {ranks}; leave out --ranks")
        return False

    def close(self, log: Log, ranks: int | None, hosts: int | None) -> Run | None:
        """Adds the run to `log` and returns it, unless it has no rows that can be imported."""
        if not self.rows:
            return None
        if self.program and self.program not in COLLECTIVES:
            log.leave_out(f"{self.program}_perf")
            return None
        if disagree(self._clues):
            log.notes.append(
                "Left out a table that mixes rows of different runs: its busbw / algbw shows "
                f"{self._implied_ranks()}. Import each run apart, with its own --ranks and --hosts."
            )
            return None
        jobs, settings = _jobs(self.devices), dict[str, object]()
        if jobs:
            first = [each for each in jobs[-1] if each.group == jobs[-1][0].group]
            if (groups := len({each.group for each in jobs[-1]})) > 1:
                settings["groups"] = groups
            if len(jobs) > 1 or self._is_whole(jobs[-1], len(first), ranks):
                ranks, hosts = len(first), len({each.host for each in first})
            else:
                jobs = []
        if not ranks:
            raise UsageError("the log has no `# Rank` lines; give --ranks, and --hosts too")
        if not self._fits(ranks):
            misfit = (
                f"busbw does not fit {ranks} ranks: busbw / algbw shows {self._implied_ranks()}"
            )
            if not self.devices:
                log.notes.append(f"Left out a run whose {misfit}. Give its --ranks and --hosts.")
                return None
            jobs, settings["ranks_in_doubt"] = [], True
            log.notes.append(
                f"The log's own {misfit}. If some ranks' lines were cut, give --ranks and --hosts."
            )
        for job in jobs:
            log.jobs.append(Job([*dict.fromkeys(printable(e.host) for e in job)], self.transport))
        self._mark_failed_rows()
        settings |= {"clock": "cpu"} if self.cpu_time else {}
        settings |= {} if self.program else {"guessed": True}
        settings |= {"unfinished": True} if self.crashed else {}
        backend = self.tool.removesuffix("-tests")
        run = Run(
            self.tool, backend, self._collective(ranks), ranks, hosts or 0, self.rows, settings
        )
        log.runs.append(run)
        return run
