"""Turns a table of nccl-tests, from text or JSON, into a run with its ranks and collective."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues, guess_collective, rows_disagree
from gradwire.importers.runs import Log, Row, Run
from gradwire.results.environment import LoggedJob
from gradwire.units import DTYPE_BYTES, listed, printable

# Maps the name of a program, without its `_perf`, to its collective.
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
_MOST_RANK_COUNTS = 8


class Device(NamedTuple):
    """Holds one entry of the list of ranks that nccl-tests prints before a table."""

    rank: int
    group: int
    host: str


def find_program(text: str) -> str | None:
    """Returns the test that a line names, such as `all_reduce` for `./all_reduce_perf -e 8G`."""
    if "_perf" not in text:
        return None
    match = _PROGRAM.search(text) or _ANNOUNCED.search(text)
    return match[1] if match else None


def row_settings(dtype: str, op: str, placement: str) -> tuple[tuple[str, str], ...]:
    """Returns the settings that tell a row from others of its size, with PyTorch's dtype names."""
    settings = (("dtype", printable(_TYPES.get(dtype, dtype))), ("placement", placement))
    return settings if op in ("", "none") else (*settings, ("op", printable(op)))


def is_divided(size: int, count: int, dtype: str) -> bool:
    """Returns whether a row's count of elements is one rank's share of its size."""
    width = 1 if dtype.startswith(("f8", "fp8")) else DTYPE_BYTES.get(_TYPES.get(dtype, dtype))
    return width is not None and 0 < 2 * count * width <= size


def _split_jobs(devices: list[Device]) -> list[list[Device]]:
    """Splits a list of ranks into the jobs that printed it.

    Programs built without MPI all count from rank 0, and may print at the same time.
    """
    devices = [*dict.fromkeys(devices)]
    if len({(device.rank, device.group) for device in devices}) == len(devices):
        return [devices] if devices else []
    by_host: dict[str, list[Device]] = {}
    for device in devices:
        by_host.setdefault(device.host, []).append(device)
    if all(any(device.rank == 0 for device in on_host) for on_host in by_host.values()):
        return [*by_host.values()]
    # An earlier run ended before its first row.
    return [devices[max((i for i, device in enumerate(devices) if device.rank == 0), default=0) :]]


@dataclass
class Table:
    """Collects the ranks and rows of one run while it is being read."""

    tool: str = "nccl-tests"
    program: str | None = None
    devices: list[Device] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    cpu_time: bool = False
    transport: str = ""
    crashed: bool = False
    failed_its_check: bool = False
    # The rows that the `error` column of older logs does not show to be exact.
    inexact: list[int] = field(default_factory=list)
    _clues: list[Clues] = field(default_factory=list)

    def add(self, rows: list[Row], clues: Clues, log: Log) -> None:
        """Adds the out-of-place and in-place timings of one printed row."""
        if usable := [row for row in rows if row.usable]:
            self._clues.append(clues)
            self.rows += usable
        elif rows and rows[0].size == 0:
            log.empty += 1
        else:
            log.broken += 1

    def _mark_failed_rows(self) -> None:
        """Marks rows as failed if the run's own check failed and no row counts wrong values.

        It marks the inexact rows. If there are none, no row can be trusted, so it marks all.
        """
        if self.failed_its_check and not any(row.fault for row in self.rows):
            for index in self.inexact or range(len(self.rows)):
                self.rows[index] = self.rows[index]._replace(fault="the run's own check failed")

    @property
    def _best_clues(self) -> Clues:
        """Returns the clues of the fastest row, which has the most digits."""
        return max(reversed(self._clues), key=lambda clues: clues.algbw)

    def _collective(self, ranks: int) -> str:
        if self.program:
            return COLLECTIVES[self.program]
        return guess_collective(self._best_clues, ranks)

    def _fits(self, ranks: int) -> bool:
        """Returns whether that many ranks could have printed the table's busbw."""
        return self._best_clues.fits(self._collective(ranks), ranks)

    def _implied_ranks(self) -> str:
        """Returns the rank counts that the rows point to, as in `8 and 16 ranks`."""
        rows = self._clues if rows_disagree(self._clues) else [self._best_clues]
        distinct: list[Clues] = []
        for row in sorted(rows, key=lambda clues: -clues.algbw):
            is_new = all(rows_disagree([row, other]) for other in distinct)
            if len(distinct) < _MOST_RANK_COUNTS and row.ratio_bounds and is_new:
                distinct.append(row)
        counts = sorted({count for row in distinct if (count := row.implied_ranks())})
        return f"{listed([*map(str, counts)])} ranks" if counts else "another collective"

    def _lists_all_ranks(self, job: list[Device], in_log: int, ranks: int | None) -> bool:
        """Returns whether the log lists all of a job's ranks. A paste may leave some out."""
        if ranks in (None, in_log):
            if not ranks and sorted(device.rank for device in job) != [*range(len(job))]:
                raise UsageError("the log lacks some ranks' lines; give --ranks and --hosts")
            return True
        if ranks < in_log or (self._fits(in_log) and not self._fits(ranks)):
            raise UsageError(f"the log has {in_log} ranks, not {ranks}; omit --ranks")
        return False

    def close(self, log: Log) -> Run | None:
        """Adds the run to `log` and returns it, unless it has no rows that can be imported."""
        if not self.rows:
            return None
        if self.program and self.program not in COLLECTIVES:
            log.leave_out(f"{self.program}_perf")
            return None
        if rows_disagree(self._clues):
            log.notes.append(
                "Left out a table that mixes rows of different runs: the ratios of busbw to algbw "
                f"imply {self._implied_ranks()}. Import each run with its own --ranks and --hosts."
            )
            return None
        ranks, hosts = log.ranks, log.hosts
        jobs, settings = _split_jobs(self.devices), dict[str, object]()
        if jobs:
            group = [device for device in jobs[-1] if device.group == jobs[-1][0].group]
            if (groups := len({device.group for device in jobs[-1]})) > 1:
                settings["groups"] = groups
            if len(jobs) > 1 or self._lists_all_ranks(jobs[-1], len(group), ranks):
                ranks, hosts = len(group), len({device.host for device in group})
            else:
                jobs = []
        if not ranks:
            raise UsageError("the log does not list its ranks; give --ranks and --hosts")
        if not self._fits(ranks):
            implied = self._implied_ranks()
            problem = f"busbw does not fit {ranks} ranks: its ratio to algbw implies {implied}"
            if not self.devices:
                log.notes.append(f"Left out a run whose {problem}. Give its --ranks and --hosts.")
                return None
            jobs, settings["ranks_in_doubt"] = [], True
            log.notes.append(
                f"The log's own {problem}. If some ranks' lines were cut, give --ranks and --hosts."
            )
        for job in jobs:
            log.jobs.append(
                LoggedJob([*dict.fromkeys(printable(d.host) for d in job)], self.transport)
            )
        self._mark_failed_rows()
        if self.cpu_time:
            settings["clock"] = "cpu"
        if not self.program:
            settings["guessed"] = True
        if self.crashed:
            settings["unfinished"] = True
        backend, collective = self.tool.removesuffix("-tests"), self._collective(ranks)
        run = Run(self.tool, backend, collective, ranks, hosts or 0, self.rows, settings)
        log.runs.append(run)
        return run
