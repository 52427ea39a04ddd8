"""Reads the tables of the OSU micro-benchmarks. Lines come with single spaces."""

import re

from gradwire.errors import UsageError
from gradwire.importers.progress import describe_silent_run
from gradwire.importers.runs import INT, NUMBER, Log, Row, Run
from gradwire.units import printable

_TITLE = re.compile(r"\bOSU (MPI|NCCL|RCCL)(?:-(\w{1,20}))? (.{1,100}?) Test\b")
# OSU also has benchmarks of OpenSHMEM and UPC, whose rows must not join the table before them.
_ANY_TITLE = re.compile(r"\bOSU [\w+-]{1,30} .{1,100}? Test\b")
_TYPE = re.compile(r"\bDatatype: MPI_(\w+)")
_HEADER = re.compile(r"\bSize (?:(?:Avg )?Latency ?\(us\)|(Bandwidth) ?\(MB/s\)).*")
# Headings hold spaces. Each ends in a unit, or is one of these words.
_COLUMN = re.compile(r"\bSize\b|\([^()]*\)|\bIterations\b|\bValidation\b")
_ROW = re.compile(rf"(?<![\w.-]){INT} [0-9]+\.[0-9].*")
_ANY_ROW = re.compile(r"[0-9] [0-9]+[.,][0-9]")
# These benchmarks run between two ranks.
_PAIRWISE = {"Latency": "pingpong", "Bandwidth": "stream", "Bi-Directional Bandwidth": "duplex"}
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
_SIZED_PER_RANK = ("allgather", "alltoall", "gather", "scatter")
_TYPES = {"FLOAT": "float32", "DOUBLE": "float64", "INT": "int32", "CHAR": "int8"}


def _split_tables(lines: list[str]) -> list[tuple[str, list[str]]]:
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


def _read_rows(lines: list[str], scale: int, log: Log) -> list[Row]:
    """Returns the rows under one title, with their sizes multiplied by `scale`."""
    rows: list[Row] = []
    settings: tuple[tuple[str, str], ...] = ()
    header, last_size, prefix_words, columns = None, 0, 0, 0
    for line in lines:
        if match := _TYPE.search(line):
            settings = (("dtype", _TYPES.get(match[1], match[1].lower())),)
        elif match := _HEADER.search(line):
            header, last_size = match, 0  # each datatype has a table of its own
            prefix_words = len(line[: match.start()].rstrip("# ").split())
            columns = len(_COLUMN.findall(match[0]))
        elif header and (match := _ROW.search(line)):
            # A row has the prefix that the header has before its `#`, and other output has not.
            if len(line[: match.start()].split()) != prefix_words:
                continue
            cells = match[0].split()
            # Values have two decimals or more, so one with fewer was cut short.
            if len(cells) != columns or not re.fullmatch(rf"(?=\d+\.\d\d){NUMBER}", cells[1]):
                log.broken += 1
                continue
            if int(cells[0]) < last_size:  # the table has ended
                header = None
                continue
            size, value = int(cells[0]), float(cells[1])
            last_size = size
            seconds = size / (value * 1e6) if header[1] and value else value * 1e-6
            fault = "its validation failed" if "Fail" in cells else None
            if log.accepts(row := Row(size * scale, seconds, settings, fault)):
                rows.append(row)
    return rows


def _read_run(title: str, body: list[str], log: Log) -> Run | None:
    """Reads one table. Returns None for a benchmark that is not imported."""
    if not (match := _TITLE.match(title)):
        log.leave_out(title)
        return None
    library, device, test = match.groups()
    ranks, hosts = log.ranks, log.hosts
    if benchmark := _PAIRWISE.get(test):
        ranks, hosts = 2, min(hosts or 0, 2)
    elif not (benchmark := _COLLECTIVES.get(test.removesuffix(" Latency"))):
        log.leave_out(f"OSU's {test} test")
        return None
    if not any(map(_ANY_ROW.search, body)):
        log.failures.append(describe_silent_run(printable(title)))
        return None
    if not ranks:
        raise UsageError("OSU does not print how many ranks ran; give --ranks")
    rows = _read_rows(body, ranks if benchmark in _SIZED_PER_RANK else 1, log)
    settings = {"device": device.lower()} if device else {}
    return Run("osu", library.lower(), benchmark, ranks, hosts or 0, rows, settings)


def read_osu(lines: list[str], crashes: set[str], log: Log) -> None:
    """Adds the tables in `lines` to `log`. `crashes` are the lines that report a crash."""
    for title, body in _split_tables(lines):
        if run := _read_run(title, body, log):
            if not crashes.isdisjoint(body):
                run.settings["unfinished"] = True
            log.runs.append(run)
