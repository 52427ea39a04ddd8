"""What nccl-tests writes with -J. Its `env` holds the user's secrets, and is never read."""

from typing import Annotated

import msgspec

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues
from gradwire.importers.crashes import describe_crash
from gradwire.importers.nccl import Device, Table, is_divided, program_in, row_settings
from gradwire.importers.runs import Log, Row

_NEWEST = 3
_MOST_RANKS = 2**20
_Few = Annotated[int, msgspec.Meta(ge=1, le=256)]


class _Device(msgspec.Struct):
    rank: int
    hostname: str
    group: int = 0


class _Config(msgspec.Struct):
    devices: list[_Device] = []
    nthreads: _Few = 1
    ngpus: _Few = 1


class _Check(msgspec.Struct):
    okay: bool | str = True


class _Timing(msgspec.Struct):
    time: float | None = None
    cpu_time: float | None = None
    alg_bw: float | None = None
    bus_bw: float | None = None
    nwrong: float | None = None


class _Row(msgspec.Struct):
    size: int
    count: int = 0
    type: str = ""
    redop: str = ""
    # Printed with a width, so it may be text with spaces.
    root: int | str = -1
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _File(msgspec.Struct):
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


def read_nccl_json(
    content: object, name: str, log: Log, ranks: int | None, hosts: int | None
) -> None:
    if isinstance(content, dict) and "measurements" in content:
        raise UsageError(f"{name} is a result of gradwire already; give it to `gradwire report`")
    try:
        file = msgspec.convert(content, _File, strict=False)  # NaN comes as text
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{name} is not nccl-tests' JSON: {error}; write it with -J") from None
    if file.version > _NEWEST:
        raise UsageError(
            f"{name} has version {file.version}, newer than {_NEWEST}; upgrade gradwire, or "
            "import the text that the run printed"
        )
    table = Table()
    table.program = program_in(" ".join(file.args[:1]))
    # A process that drives several GPUs lists only the first.
    listed, driven = file.config.devices, file.config.nthreads * file.config.ngpus
    more = range(1 if any(each.rank % driven for each in listed) else driven)
    if len(listed) * len(more) > _MOST_RANKS:
        raise UsageError(f"{name} lists more than {_MOST_RANKS:,} ranks; write it again with -J")
    table.devices = [Device(d.rank + n, d.group, d.hostname) for d in listed for n in more]
    for each in file.results:
        groups = {"out-of-place": each.out_of_place, "in-place": each.in_place}
        timings = {placement: timing for placement, timing in groups.items() if timing}
        table.cpu_time |= any(t.time is None and t.cpu_time is not None for t in timings.values())
        rows = [
            Row(
                each.size,
                (timing.time or timing.cpu_time or 0) * 1e-6,
                row_settings(each.type.strip(), each.redop.strip(), placement),
                f"{timing.nwrong:g} values were wrong" if (timing.nwrong or 0) > 0 else None,
            )
            for placement, timing in timings.items()
        ]
        table.add(rows, _clues(each), log)
    checks = filter(None, [file.out_of_bounds, file.bitwise_mismatches])
    table.failed_its_check = any(str(check.okay).lower() == "false" for check in checks)
    if errors := [error.strip() for error in file.errors if error.strip()]:
        table.crashed = True
        log.failures.append(describe_crash(errors))
    table.close(log, ranks, hosts)
