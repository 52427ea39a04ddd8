"""Reads the tables that nccl-tests and rccl-tests print, in every layout since 2019.

Lines come with their white space reduced to single spaces. Patterns search, and do not match from
the start, since launchers put all kinds of prefixes there.
"""

import re

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues
from gradwire.importers.nccl import Device, Table, find_program, is_divided, row_settings
from gradwire.importers.progress import Progress
from gradwire.importers.runs import INT, NUMBER, Log, Row, Run

_HEADER = re.compile(r"\bsize count type (?:\S{1,20} ){0,6}?(?:cpu)?time algbw busbw\b.*")
# A table that was made by hand has the units in its headings.
_UNITS = re.compile(r" ?\((?:b|elements|us|gb/s)\)")
_OLD_HEADER = re.compile(r"algbw busbw res\b")
_ROW = re.compile(rf"(?<![\w.-])({INT} {INT} [a-z][a-z0-9_]*+)(?: .*|[^\s:]{{0,100}}+:.*|$)")
_CELL = re.compile(rf"{NUMBER}|N/A|-?nan|inf")
_RANK = re.compile(rf"Rank ({INT}) (?:Group ({INT}) )?(?:Pid \d+ )?on (\S+)")
_THREADS = re.compile(r"nThread \d+ nGpus")
_VERSION = re.compile(r"ccl-tests:? [vV]ersion")
_NETWORK = re.compile(r"NCCL INFO Using network (\w+)")
_FAILED = re.compile(r"(Out of bounds values|Bitwise mismatches) ?: ?\d+ FAILED")
_TIMES = ("time", "cputime")
# Each of these is work for every line, so a log must not be able to make it grow.
_MOST_STREAMS, _MOST_PREFIX_LENGTHS, _MOST_COLUMNS = 1024, 16, 40


def _find_header(line: str) -> re.Match[str] | None:
    """Finds a table's column headings in a line, in lower case and without their units."""
    lower = line.lower()
    return _HEADER.search(_UNITS.sub("", lower)) if "algbw" in lower else None


def _rounding(cell: str) -> float:
    """Returns half of the last place of a printed number."""
    digits, _, exponent = cell.lower().partition("e")
    return 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


def _split_streams(lines: list[str]) -> list[list[str]]:
    """Splits the lines of jobs that printed at the same time, by the prefixes of their lines."""
    prefixes = {line[: head.start()].rstrip("# ") for line in lines if (head := _find_header(line))}
    lengths = sorted({*map(len, prefixes)}, reverse=True)
    too_many = len(prefixes) > _MOST_STREAMS or len(lengths) > _MOST_PREFIX_LENGTHS
    if len(prefixes) < 2 or "" in prefixes or too_many:
        return [lines]
    rows = filter(None, (_ROW.search(line) for line in lines if "CCL " not in line))
    row_prefixes = {row.string[: row.start()].rstrip() for row in rows if row[0].count(" ") > 5}
    # Line numbers and times differ from header to header too, but then so do those of the rows.
    if not row_prefixes or not row_prefixes <= prefixes:
        return [lines]
    streams: dict[str, list[str]] = {prefix: [] for prefix in sorted(prefixes)}
    for line in lines:
        if prefix := next((line[:n] for n in lengths if line[:n] in streams), None):
            streams[prefix].append(line)
    return [*streams.values()]


class _Reader:
    """Reads the lines of one stream, and adds its runs to the log."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._table, self._progress = Table(), Progress()
        self._columns: list[str] = []
        self._placements = ["out-of-place", "in-place"]
        self._starts = self._footers = 0
        # A sentence about each run that seems to have stopped early, with the run if it has rows.
        self._unfinished: list[tuple[str, Run | None]] = []

    def _begin_run(self) -> None:
        """Closes the previous table, at a line that can only come before a run's rows."""
        if self._columns:
            self._close_table()

    def _close_table(self) -> None:
        """Adds the current table to the log, notes whether it looks cut, and starts a new one."""
        table, progress = self._table, self._progress
        run = table.close(self._log)
        self._unfinished += [(sentence, None) for sentence in progress.never_printed()]
        if not table.crashed and (sentence := progress.stopped_early(table.program)):
            self._unfinished.append((sentence, run))
        self._starts += len(progress.programs)
        # The ending of a run whose beginning was not pasted must not stand for a later run's.
        self._footers = min(self._footers + progress.footers, self._starts)
        self._table, self._progress, self._columns = Table(), Progress(), []

    def finish(self) -> None:
        """Closes the last table, and records the runs that did not get to their end."""
        self._close_table()
        # The lines of jobs that print at the same time can make a table look cut. If there are
        # as many endings as beginnings, none was.
        if 0 < self._starts <= self._footers:
            return
        for sentence, run in self._unfinished:
            self._log.failures.append(sentence)
            if run:
                run.settings["unfinished"] = True

    def read(self, line: str, reports_crash: bool) -> None:
        """Reads the next line, of whichever kind it is."""
        if _OLD_HEADER.search(line):
            raise UsageError(
                "this log is from nccl-tests before 2019, with a `res` column and times in ms; "
                "run a newer nccl-tests"
            )
        self._table.crashed |= reports_crash and bool(self._columns)
        if self._columns and (match := _ROW.search(line)) and "CCL " not in line[: match.start()]:
            self._read_row(match[0].split())
        elif match := _find_header(line):
            self._read_header(match[0].split())
        elif match := _RANK.search(line):
            self._begin_run()
            self._table.devices.append(Device(int(match[1]), int(match[2] or 0), match[3]))
        elif match := _NETWORK.search(line):
            self._table.transport = match[1]
        elif "Out of bounds values" in line or "Bitwise mismatches" in line:
            self._progress.footers += "Out of bounds" in line
            self._table.failed_its_check |= bool(_FAILED.search(line))
        elif "Avg bus bandwidth" in line or "test concluded" in line:
            self._progress.footers = self._progress.footers or int(bool(self._columns))
        elif "-place" in line:
            self._placements = re.findall("out-of-place|in-place", line) or self._placements
        elif "OSU" in line:
            self._begin_run()
        elif not reports_crash:
            self._read_opening(line)
        if not self._table.rows and any(w in line for w in ("rccl-tests", "RCCL ver", "Instinct")):
            self._table.tool = "rccl-tests"

    def _read_opening(self, line: str) -> None:
        """Reads a line that may begin a run: a command, a version or the run's settings."""
        announces, has_settings = "Collective test starting" in line, _THREADS.search(line)
        program = find_program(line) if announces or "CCL " not in line else None
        if announces or has_settings or program or _VERSION.search(line):
            self._begin_run()
            self._table.program = program or self._table.program
        if announces:
            self._progress.announced.append(program)
        if has_settings:
            self._progress.started.append(self._table.program)
        if "maxBytes" in line:
            self._progress.read_sweep(line)

    def _read_header(self, columns: list[str]) -> None:
        """Starts a table with these column headings."""
        # A header follows rows if the program loops, or if a paste left the ranks out.
        if self._table.rows:
            previous = self._table
            self._close_table()
            self._table.tool, self._table.program = previous.tool, previous.program
        self._columns = columns[:_MOST_COLUMNS]
        self._progress.headers += 1
        self._table.cpu_time = "cputime" in columns
        if "proto" in columns:
            self._table.tool = "rccl-tests"

    def _read_row(self, cells: list[str]) -> None:
        """Adds a printed row to the table, or counts it as broken."""
        columns = self._columns
        if "redop" in columns:
            # A collective that does not reduce may leave this column blank.
            index = columns.index("redop")
            if len(cells) > index and not cells[index][0].isalpha():
                cells.insert(index, "")
        starts = [index for index, name in enumerate(columns) if name in _TIMES][:2]
        leading = dict(zip(columns[: starts[0]], cells, strict=False))
        groups = [cells[start : start + 4] for start in starts]
        intact = all(len(group) == 4 and all(map(_CELL.fullmatch, group)) for group in groups)
        size, op = int(cells[0]), leading.get("redop", "")
        is_cut = len(cells) < starts[-1] + 4 or (not intact and "NCCL" in cells)
        self._progress.last_size, self._progress.last_row_is_cut = size, is_cut
        if not intact or not re.fullmatch(r"-?\d{1,9}", leading.get("root", "0")):
            self._log.broken += 1
            return
        placements = self._placements if len(groups) == 1 else ["out-of-place", "in-place"]
        counts_wrong = "#wrong" in columns or "wrong" in columns
        rows: list[Row] = []
        for placement, (time, _, _, wrong) in zip(placements, groups, strict=False):
            differs = wrong != "N/A" and float(wrong) != 0
            row = Row(
                size,
                float(time.replace("N/A", "0")) * 1e-6,
                row_settings(cells[2], op, placement),
                f"{wrong} values were wrong" if differs and counts_wrong else None,
            )
            if row.usable and differs:
                self._table.inexact.append(len(self._table.rows) + sum(r.usable for r in rows))
            rows.append(row)
        algbw, busbw = (cell.replace("N/A", "0") for cell in groups[0][1:3])
        clues = Clues(
            float(algbw),
            float(busbw),
            rounding=max(_rounding(algbw), _rounding(busbw), 0.005),
            reduces=op not in ("", "none"),
            rooted=int(leading.get("root", -1)) >= 0,
            divided=is_divided(size, int(cells[1]), cells[2]),
            in_place_unchecked=groups[0][3] != "N/A" and groups[-1][3] == "N/A",
        )
        self._table.add(rows, clues, self._log)


def read_nccl_text(lines: list[str], crashes: set[str], log: Log) -> None:
    """Adds the runs in `lines` to `log`. `crashes` are the lines that report a crash."""
    for stream in _split_streams(lines):
        reader = _Reader(log)
        for line in stream:
            reader.read(line, line in crashes)
        reader.finish()
