"""The tables of the OSU micro-benchmarks. Lines come with single spaces."""

import re

from gradwire.errors import UsageError
from gradwire.importers.runs import NUMBER, WHOLE, Log, Row, Run
from gradwire.units import printable

_TITLE = re.compile(r"\bOSU (MPI|NCCL|RCCL)(?:-(\w{1,20}))? (.{1,100}?) Test\b")
# OSU also has benchmarks of OpenSHMEM and UPC, whose rows must not join the table before them.
_ANY_TITLE = re.compile(r"\bOSU [\w+-]{1,30} .{1,100}? Test\b")
_TYPE = re.compile(r"\bDatatype: MPI_(\w+)")
_HEADER = re.compile(r"\bSize (?:(?:Avg )?Latency ?\(us\)|(Bandwidth) ?\(MB/s\)).*")
# Headings hold spaces. Each ends in a unit, or is one of these words.
_COLUMN = re.compile(r"\bSize\b|\([^()]*\)|\bIterations\b|\bValidation\b")
_ROW = re.compile(rf"(?<![\w.-]){WHOLE} [0-9]+\.[0-9].*")
_ANY_ROW = re.compile(r"[0-9] [0-9]+[.,][0-9]")
_PAIRS = {"Latency": "pingpong", "Bandwidth": "stream", "Bi-Directional Bandwidth": "duplex"}
_COLLECTIVES = {
    "Allreduce": "allreduce",
    "Allgather": "allgather",
    "Reduce_scatter": "reduce_scatter",
    "Broadcast": "broadcast",
    "Reduce": "reduce",
    "All-to-All Personalized Exchange": "alltoall",
    "Gather": "gather",
    "Scatter": "scatter",
}
# OSU prints one rank's share of these, where nccl-tests prints the whole.
_BY_SHARE = ("allgather", "alltoall", "gather", "scatter")
_TYPES = {"FLOAT": "float32", "DOUBLE": "float64", "INT": "int32", "CHAR": "int8"}


def _tables(lines: list[str]) -> list[tuple[str, list[str]]]:
    """Returns each title with the lines after it, up to the next title or run of nccl-tests."""
    tables: list[tuple[str, list[str]]] = []
    body: list[str] | None = None
    for line in lines:
        if "OSU" in line and (title := _ANY_TITLE.search(line)):
            body = []
            tables.append((title[0], body))
        elif "algbw" in line or "nThread" in line or "Collective test" in line:
            body = None
        elif body is not None:
            body.append(line)
    return tables


def _rows(lines: list[str], scale: int, log: Log) -> list[Row]:
    rows: list[Row] = []
    settings: tuple[tuple[str, str], ...] = ()
    header, last, prefix_words, columns = None, 0, 0, 0
    for line in lines:
        if found := _TYPE.search(line):
            settings = (("dtype", _TYPES.get(found[1], found[1].lower())),)
        elif found := _HEADER.search(line):
            header, last = found, 0  # each datatype has a table of its own
            prefix_words = len(line[: found.start()].rstrip("# ").split())
            columns = len(_COLUMN.findall(found[0]))
        elif header and (found := _ROW.search(line)):
            # A row has the prefix that the header has before its `#`, and other output has not.
            if len(line[: found.start()].split()) != prefix_words:
                continue
            cells = found[0].split()
            whole = len(cells) == columns
            # Values have two decimals or more, so one with fewer was cut short.
            if not whole or not re.fullmatch(rf"(?=\d+\.\d\d){NUMBER}", cells[1]):
                log.broken += 1
                continue
            if int(cells[0]) < last:  # the table has ended
                header = None
                continue
            size, value = int(cells[0]), float(cells[1])
            last = size
            seconds = size / (value * 1e6) if header[1] and value else value * 1e-6
            fault = "its validation failed" if "Fail" in cells else None
            if log.accepts(row := Row(size * scale, seconds, settings, fault)):
                rows.append(row)
    return rows


def _run(title: str, body: list[str], log: Log, ranks: int | None, hosts: int | None) -> Run | None:
    """Reads one table. Returns None for a benchmark that is not imported."""
    found = _TITLE.match(title)
    if not found:
        log.leave_out(title)
        return None
    library, device, test = found.groups()
    if benchmark := _PAIRS.get(test):
        ranks, hosts = 2, min(hosts or 0, 2)
    elif not (benchmark := _COLLECTIVES.get(test.removesuffix(" Latency"))):
        log.leave_out(f"OSU's {test} test")
        return None
    if not any(map(_ANY_ROW.search, body)):
        log.failures.append(
            f"{printable(title)} started and never printed a row. It crashed, hung or was killed, "
            "or the log was cut short."
        )
        return None
    if not ranks:
        raise UsageError("OSU does not print how many ranks ran; give --ranks")
    rows = _rows(body, ranks if benchmark in _BY_SHARE else 1, log)
    settings = {"device": device.lower()} if device else {}
    return Run("osu", library.lower(), benchmark, ranks, hosts or 0, rows, settings)


def read_osu(
    lines: list[str], crashes: set[str], log: Log, ranks: int | None, hosts: int | None
) -> None:
    """Adds the tables in `lines` to `log`. `crashes` are the lines that report a crash."""
    for title, body in _tables(lines):
        if run := _run(title, body, log, ranks, hosts):
            if not crashes.isdisjoint(body):
                run.settings["unfinished"] = True
            log.runs.append(run)
