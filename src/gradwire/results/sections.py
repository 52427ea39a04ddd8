"""Divides a result's rows into sections, each of which makes one table."""

from typing import NamedTuple

from msgspec.structs import replace

from gradwire.results.schema import WATCH, Measurement, Result
from gradwire.results.settings import settings_of

# The last stage of a tuning run.
CONFIRMATION = "confirmation"
# The section that shows an NCCL log, which has no rows of its own.
NCCL_LOG = "nccl-log"
# The collectives that `allreduce --op` times besides all-reduce, and the kind of their sections.
OTHER_OPS = (
    "allgather",
    "reduce_scatter",
    "alltoall",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "sendrecv",
)
COLLECTIVE = "collective"
# The section of `tune -- COMMAND`.
JOB_TUNING = "job-tuning"


class Section(NamedTuple):
    """Holds the rows that belong in one table."""

    # The rows' benchmark, or else a kind such as "prediction", "imported", "links" or "other".
    kind: str
    # The result with these rows alone.
    result: Result

    @property
    def timed(self) -> list[Measurement]:
        """Returns the rows that have a time."""
        return [row for row in self.result.measurements if row.status == "ok" and row.seconds]


def is_search_trial(row: Measurement) -> bool:
    """Returns whether the row is from a tuning run's search, and so depends on earlier winners."""
    return settings_of(row).stage not in ("", CONFIRMATION)


def _key(row: Measurement) -> tuple[object, ...]:
    """Returns the kind of the row's section, followed by what all rows of that section share."""
    settings = settings_of(row)
    if row.predicted and settings.change:
        return ("replay",)
    if row.predicted:
        return ("prediction",) if row.prediction and settings.strategy else ("other",)
    if row.benchmark == WATCH:
        return (WATCH,)
    if not row.bytes or row.benchmark in (
        "prediction",
        "replay",
        "imported",
        "links",
        "tuning",
        NCCL_LOG,
        COLLECTIVE,
        JOB_TUNING,
    ):
        return ("other",)
    if row.statistic == "mean_rank":
        return ("imported", row.backend, row.benchmark, row.ranks, row.hosts, settings.run)
    if settings.from_host and settings.to_host:
        return ("links",)
    if settings.strategy and settings.stage:
        return (JOB_TUNING if settings.job else "tuning",)
    if row.benchmark in OTHER_OPS:
        return (COLLECTIVE, row.benchmark, settings.dtype, row.ranks, row.hosts)
    # Other benchmarks compare rows on different numbers of ranks in one table.
    place = (row.ranks, row.hosts) if row.benchmark == "allreduce" else ()
    return (row.benchmark, settings.model, settings.dtype, *place)


def sections(result: Result) -> list[Section]:
    """Returns the result's sections, in the order of their first rows."""
    groups: dict[tuple[object, ...], list[Measurement]] = {}
    for row in result.measurements:
        groups.setdefault(_key(row), []).append(row)
    return [
        Section(str(key[0]), replace(result, measurements=rows)) for key, rows in groups.items()
    ]
