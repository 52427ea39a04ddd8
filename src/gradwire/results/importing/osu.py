"""The tables of the OSU micro-benchmarks. Lines come with single spaces."""

import re

from gradwire.errors import UsageError
from gradwire.results.importing.runs import NUMBER, WHOLE, Log, Row, Run
from gradwire.units import printable

_TITLE = re.compile(r"\bOSU MPI(?:-(\w+))? (.+?) Test\b")
_TYPE = re.compile(r"\bDatatype: MPI_(\w+)")
_HEADER = re.compile(r"\bSize (?:(?:Avg )?Latency ?\(us\)|(Bandwidth) ?\(MB/s\)).*")
# Headings hold spaces. Each ends in a unit, or is one of these words.
_COLUMN = re.compile(r"\bSize\b|\([^()]*\)|\bIterations\b|\bValidation\b")
_ROW = re.compile(rf"(?<![\w.-]){WHOLE} [0-9]+\.[0-9].*")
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


def _tables(lines: list[str]) -> list[tuple[re.Match[str], list[str]]]:
    tables: list[tuple[re.Match[str], list[str]]] = []
    for line in lines:
        if "OSU" in line and (title := _TITLE.search(line)):
            tables.append((title, []))
        elif tables:
            tables[-1][1].append(line)
    return tables


def _rows(lines: list[str], scale: int, log: Log) -> list[Row]:
    rows: list[Row] = []
    settings: tuple[tuple[str, str], ...] = ()
    header, last = None, 0
    for line in lines:
        if found := _TYPE.search(line):
            settings = (("dtype", _TYPES.get(found[1], found[1].lower())),)
        elif found := _HEADER.search(line):
            header, last = found, 0  # each datatype has a table of its own
        elif "algbw" in line:  # another tool's table follows
            header = None
        elif header and (found := _ROW.search(line)):
            # A row has the prefix that the header has before its `#`, and other output has not.
            prefix = header.string[: header.start()].rstrip("# ")
            if len(line[: found.start()].split()) != len(prefix.split()):
                continue
            cells = found[0].split()
            whole = len(cells) == len(_COLUMN.findall(header[0]))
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
            if (row := Row(size * scale, seconds, settings, fault)).usable:
                rows.append(row)
            elif size:
                log.broken += 1
            else:
                log.empty += 1
    return rows


def read_osu(lines: list[str], log: Log, ranks: int | None, hosts: int | None) -> None:
    for title, body in _tables(lines):
        settings = {"device": title[1].lower()} if title[1] else {}
        if benchmark := _PAIRS.get(title[2]):
            rows = _rows(body, 1, log)
            log.runs.append(Run("osu", "mpi", benchmark, 2, min(hosts or 0, 2), rows, settings))
        elif benchmark := _COLLECTIVES.get(title[2].removesuffix(" Latency")):
            if not ranks:
                raise UsageError("OSU does not print how many ranks ran; give --ranks")
            rows = _rows(body, ranks if benchmark in _BY_SHARE else 1, log)
            log.runs.append(Run("osu", "mpi", benchmark, ranks, hosts or 0, rows, settings))
        else:
            log.notes.append(
                f"Left out OSU's {printable(title[2])} test, which has no counterpart."
            )
