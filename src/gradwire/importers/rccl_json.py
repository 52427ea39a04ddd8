"""Reads the JSON that rccl-tests writes with `-Z json`: one flat record for each timing."""

from typing import Annotated

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues
from gradwire.importers.nccl import COLLECTIVES, row_settings
from gradwire.importers.runs import Log, Row, Run
from gradwire.units import printable

_Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
# The records spell `all_reduce` as `AllReduce`.
_COLLECTIVES = {program.replace("_", ""): name for program, name in COLLECTIVES.items()}


class _Record(msgspec.Struct, rename="camel"):
    """Holds one timing, in microseconds, and the layout of the job that took it."""

    name: str
    size: int
    time: float
    in_place: int = 0
    type: str = ""
    redop: str = ""
    alg_bw: float = 0
    bus_bw: float = 0
    wrong: int | str = "N/A"
    # A build with MPI gives these. Its `ranks` are processes, each of which drives some GPUs.
    ranks: _Count = 1
    ranks_per_node: _Count | None = None
    gpus_per_rank: _Count = 1
    # A build without MPI gives this instead.
    gpus: _Count = 1

    @property
    def layout(self) -> tuple[int, int, int]:
        """Returns the number of processes, the stated number per node, and the GPUs of each."""
        return self.ranks, self.ranks_per_node or self.ranks, self.gpus_per_rank * self.gpus

    def as_row(self) -> Row:
        wrong = str(self.wrong).strip()
        placement = "in-place" if self.in_place else "out-of-place"
        return Row(
            self.size,
            self.time * 1e-6,
            row_settings(self.type, self.redop, placement),
            None if wrong in ("0", "N/A") else f"{printable(wrong[:20])} values were wrong",
        )


def _build_run(collective: str, records: list[_Record], log: Log) -> Run:
    """Builds one run from records that have the same collective and layout.

    rccl-tests may fill `ranksPerNode` with the processes of one communicator, wherever they ran.
    So several "nodes" may be groups that ran side by side, and one "node" may be many hosts.
    """
    processes, per_node, gpus = records[0].layout
    ranks, nodes = processes * gpus, max(processes // per_node, 1)
    fastest = max(records, key=lambda record: record.alg_bw)
    clues = Clues(fastest.alg_bw, fastest.bus_bw)
    settings: dict[str, object] = {}
    hosts = log.hosts
    if clues.fits(collective, ranks):
        hosts = hosts or (nodes if nodes > 1 else 0)
    elif clues.fits(collective, per_node * gpus):
        ranks, settings = per_node * gpus, {"groups": nodes}
    else:
        settings = {"ranks_in_doubt": True}
    hosts = 1 if processes == 1 else hosts
    rows = [row for record in records if log.accepts(row := record.as_row())]
    return Run("rccl-tests", "rccl", collective, ranks, min(hosts or 0, ranks), rows, settings)


def read_rccl_json(content: object, log: Log) -> None:
    """Adds the runs in the parsed JSON to `log`."""
    try:
        records = msgspec.convert(content, list[_Record], strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(
            f"{log.name} is not rccl-tests' JSON: {printable(str(error))}; write it with -Z json"
        ) from None
    runs: dict[tuple[str, tuple[int, int, int]], list[_Record]] = {}
    for record in records:
        runs.setdefault((record.name, record.layout), []).append(record)
    for (test, _), run_records in runs.items():
        if collective := _COLLECTIVES.get(test.lower()):
            run = _build_run(collective, run_records, log)
            if log.ranks not in (None, run.ranks):
                raise UsageError(f"the log has {run.ranks} ranks, not {log.ranks}; omit --ranks")
            log.runs.append(run)
        else:
            log.leave_out(f"rccl-tests' {test} test")
