"""Reads the JSON that nccl-tests writes with -J.

The file's `env` holds the user's secrets, and is never read.
"""

from typing import Annotated

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues
from gradwire.importers.crashes import describe_crash
from gradwire.importers.nccl import Device, Table, find_program, is_divided, row_settings
from gradwire.importers.runs import Log, Row

_NEWEST_VERSION = 3
_MOST_RANKS = 2**20
_SmallCount = Annotated[int, msgspec.Meta(ge=1, le=256)]


class _Device(msgspec.Struct):
    """Describes one process of the run, by its first GPU."""

    rank: int
    hostname: str
    group: int = 0


class _Config(msgspec.Struct):
    """Lists the processes, with the threads of each and the GPUs of each thread."""

    devices: list[_Device] = []
    nthreads: _SmallCount = 1
    ngpus: _SmallCount = 1


class _Check(msgspec.Struct):
    """Holds the outcome of a check of the whole run."""

    okay: bool | str = True


class _Timing(msgspec.Struct):
    """Holds the in-place or the out-of-place half of a row. Times are in microseconds."""

    time: float | None = None
    cpu_time: float | None = None
    alg_bw: float | None = None
    bus_bw: float | None = None
    nwrong: float | None = None


class _Row(msgspec.Struct):
    """Holds the timings of one size, type and operation."""

    size: int
    count: int = 0
    type: str = ""
    redop: str = ""
    # The root is printed with a width, so it may be text with spaces.
    root: int | str = -1
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _File(msgspec.Struct):
    """Holds the parts of the file that are imported."""

    results: list[_Row]
    version: int = 1
    args: list[str] = []
    errors: list[str] = []
    out_of_bounds: _Check | None = None
    bitwise_mismatches: _Check | None = None
    config: _Config = msgspec.field(default_factory=_Config)


def _was_checked(timing: _Timing | None) -> bool:
    # A count that was not taken is null, NaN or -1.
    return timing is not None and timing.nwrong is not None and timing.nwrong >= 0


def _clues(row: _Row) -> Clues:
    """Returns what a row shows about the collective and the rank count."""
    timing = row.out_of_place or row.in_place or _Timing()
    return Clues(
        timing.alg_bw or 0,
        timing.bus_bw or 0,
        reduces=row.redop.strip() not in ("", "none"),
        rooted=str(row.root).strip().isdecimal(),
        divided=is_divided(row.size, row.count, row.type.strip()),
        in_place_unchecked=bool(row.in_place)
        and _was_checked(row.out_of_place)
        and not _was_checked(row.in_place),
    )


def read_nccl_json(content: object, log: Log) -> None:
    """Adds the run in the parsed JSON to `log`."""
    name = log.name
    if isinstance(content, dict) and "measurements" in content:
        raise UsageError(f"{name} is a result of gradwire already; give it to `gradwire report`")
    try:
        file = msgspec.convert(content, _File, strict=False)  # NaN comes as text
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{name} is not nccl-tests' JSON: {error}; write it with -J") from None
    if file.version > _NEWEST_VERSION:
        raise UsageError(
            f"{name} has version {file.version}, newer than {_NEWEST_VERSION}; upgrade gradwire, "
            "or import the text that the run printed"
        )
    table = Table(program=find_program(" ".join(file.args[:1])))
    # A process that drives several GPUs lists only the first.
    listed, gpus = file.config.devices, file.config.nthreads * file.config.ngpus
    offsets = range(1 if any(device.rank % gpus for device in listed) else gpus)
    if len(listed) * len(offsets) > _MOST_RANKS:
        raise UsageError(f"{name} lists more than {_MOST_RANKS:,} ranks; write it again with -J")
    table.devices = [Device(d.rank + n, d.group, d.hostname) for d in listed for n in offsets]
    for entry in file.results:
        groups = {"out-of-place": entry.out_of_place, "in-place": entry.in_place}
        timings = {placement: timing for placement, timing in groups.items() if timing}
        table.cpu_time |= any(t.time is None and t.cpu_time is not None for t in timings.values())
        rows = [
            Row(
                entry.size,
                (timing.time or timing.cpu_time or 0) * 1e-6,
                row_settings(entry.type.strip(), entry.redop.strip(), placement),
                f"{timing.nwrong:g} values were wrong" if (timing.nwrong or 0) > 0 else None,
            )
            for placement, timing in timings.items()
        ]
        table.add(rows, _clues(entry), log)
    checks = filter(None, [file.out_of_bounds, file.bitwise_mismatches])
    table.failed_its_check = any(str(check.okay).lower() == "false" for check in checks)
    if errors := [error.strip() for error in file.errors if error.strip()]:
        table.crashed = True
        log.failures.append(describe_crash(errors))
    table.close(log)
