"""The tables that nccl-tests and rccl-tests print, of every year since 2019.

Lines come with their white space reduced to single spaces. Patterns search, and do not match from
the start, since launchers put all kinds of prefixes there.
"""

import re

from gradwire.errors import UsageError
from gradwire.importers.collectives import Clues
from gradwire.importers.nccl import Device, Table, is_divided, program_in, row_settings
from gradwire.importers.progress import Progress
from gradwire.importers.runs import NUMBER, WHOLE, Log, Row, Run

_HEADER = re.compile(r"\bsize count type (?:\S{1,20} ){0,6}?(?:cpu)?time algbw busbw\b.*")
# A table that was made by hand has the units in its headings.
_UNITS = re.compile(r" ?\((?:b|elements|us|gb/s)\)")
_OLD_HEADER = re.compile(r"algbw busbw res\b")
_ROW = re.compile(rf"(?<![\w.-])({WHOLE} {WHOLE} [a-z][a-z0-9_]*+)(?: .*|[^\s:]{{0,100}}+:.*|$)")
_CELL = re.compile(rf"{NUMBER}|N/A|-?nan|inf")
_RANK = re.compile(rf"Rank ({WHOLE}) (?:Group ({WHOLE}) )?(?:Pid \d+ )?on (\S+)")
_THREADS = re.compile(r"nThread \d+ nGpus")
_VERSION = re.compile(r"ccl-tests:? [vV]ersion")
_NETWORK = re.compile(r"NCCL INFO Using network (\w+)")
_FAILED = re.compile(r"(Out of bounds values|Bitwise mismatches) ?: ?\d+ FAILED")
_TIMES = ("time", "cputime")
# Each of these is work for every line, so a log must not be able to make it grow.
_MOST_STREAMS, _MOST_PREFIX_LENGTHS, _MOST_COLUMNS = 1024, 16, 40


def _header_in(line: str) -> re.Match[str] | None:
    lower = line.lower()
    return _HEADER.search(_UNITS.sub("", lower)) if "algbw" in lower else None


def _rounding(cell: str) -> float:
    """Returns half of the last place of a printed number."""
    digits, _, exponent = cell.lower().partition("e")
    return 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


def _streams(lines: list[str]) -> list[list[str]]:
    """Jobs that printed at the same time, told apart by the prefixes of their lines."""
    headed = {line[: found.start()].rstrip("# ") for line in lines if (found := _header_in(line))}
    lengths = sorted({*map(len, headed)}, reverse=True)
    if not 1 < len(headed) <= _MOST_STREAMS or "" in headed or len(lengths) > _MOST_PREFIX_LENGTHS:
        return [lines]
    rows = (found for line in lines if "CCL " not in line and (found := _ROW.search(line)))
    filled = {row.string[: row.start()].rstrip() for row in rows if row[0].count(" ") > 5}
    # Line numbers and times differ from header to header too, but then so do those of the rows.
    if not filled or not filled <= headed:
        return [lines]
    streams: dict[str, list[str]] = {prefix: [] for prefix in sorted(headed)}
    for line in lines:
        if prefix := next((line[:n] for n in lengths if line[:n] in streams), None):
            streams[prefix].append(line)
    return [*streams.values()]


class _Reader:
    """Reads the lines of one stream, and adds its runs to the log."""

    def __init__(self, log: Log, ranks: int | None, hosts: int | None) -> None:
        self._log, self._given = log, (ranks, hosts)
        self._table, self._progress = Table(), Progress()
        self._columns: list[str] = []
        self._placements = ["out-of-place", "in-place"]
        self._starts = self._footers = 0
        # What seems to have stopped early, with its run if it has rows.
        self._unfinished: list[tuple[str, Run | None]] = []

    def _begin(self) -> None:
        """Closes the table before, at a line that can only come before a run's rows."""
        if self._columns:
            self._close()

    def _close(self) -> None:
        table, progress = self._table, self._progress
        run = table.close(self._log, *self._given)
        self._unfinished += [(sentence, None) for sentence in progress.never_printed()]
        if not table.crashed and (sentence := progress.stopped_early(table.program)):
            self._unfinished.append((sentence, run))
        self._starts += len(progress.programs)
        # The ending of a run whose beginning was not pasted must not stand for a later run's.
        self._footers = min(self._footers + progress.footers, self._starts)
        self._table, self._progress, self._columns = Table(), Progress(), []

    def finish(self) -> None:
        """Closes the last table, and records the runs that did not get to their end."""
        self._close()
        # The lines of jobs that print at the same time can make a table look cut. If there are
        # as many endings as beginnings, none was.
        if 0 < self._starts <= self._footers:
            return
        for sentence, run in self._unfinished:
            self._log.failures.append(sentence)
            if run:
                run.settings["unfinished"] = True

    def read(self, line: str, reports_crash: bool) -> None:
        if _OLD_HEADER.search(line):
            raise UsageError(
                "this log is from nccl-tests before 2019, with a `res` column and times in ms; "
                "run a newer nccl-tests"
            )
        self._table.crashed |= reports_crash and bool(self._columns)
        if self._columns and (found := _ROW.search(line)) and "CCL " not in line[: found.start()]:
            self._row(found[0].split())
        elif found := _header_in(line):
            self._header(found[0].split())
        elif found := _RANK.search(line):
            self._begin()
            self._table.devices.append(Device(int(found[1]), int(found[2] or 0), found[3]))
        elif found := _NETWORK.search(line):
            self._table.transport = found[1]
        elif "Out of bounds values" in line or "Bitwise mismatches" in line:
            self._progress.footers += "Out of bounds" in line
            self._table.failed_its_check |= bool(_FAILED.search(line))
        elif "Avg bus bandwidth" in line or "test concluded" in line:
            self._progress.footers = self._progress.footers or int(bool(self._columns))
        elif "-place" in line:
            self._placements = re.findall("out-of-place|in-place", line) or self._placements
        elif "OSU" in line:
            self._begin()
        elif not reports_crash:
            self._opening(line)
        if not self._table.rows and any(w in line for w in ("rccl-tests", "RCCL ver", "Instinct")):
            self._table.tool = "rccl-tests"

    def _opening(self, line: str) -> None:
        """Reads a line that may begin a run: a command, a version or the run's settings."""
        announces, has_settings = "Collective test starting" in line, _THREADS.search(line)
        program = program_in(line) if announces or "CCL " not in line else None
        if announces or has_settings or program or _VERSION.search(line):
            self._begin()
            self._table.program = program or self._table.program
        if announces:
            self._progress.announced.append(program)
        if has_settings:
            self._progress.started.append(self._table.program)
        if "maxBytes" in line:
            self._progress.read_sweep(line)

    def _header(self, columns: list[str]) -> None:
        if self._table.rows:  # a loop in the program, or a paste that left the ranks out
            before = self._table
            self._close()
            self._table.tool, self._table.program = before.tool, before.program
        self._columns = columns[:_MOST_COLUMNS]
        self._progress.headers += 1
        self._table.cpu_time = "cputime" in columns
        if "proto" in columns:
            self._table.tool = "rccl-tests"

    def _row(self, cells: list[str]) -> None:
        columns = self._columns
        if "redop" in columns:
            at = columns.index("redop")
            if len(cells) > at and not cells[at][0].isalpha():
                cells.insert(at, "")
        starts = [index for index, name in enumerate(columns) if name in _TIMES][:2]
        lead = dict(zip(columns[: starts[0]], cells, strict=False))
        groups = [cells[start : start + 4] for start in starts]
        whole = all(len(group) == 4 and all(map(_CELL.fullmatch, group)) for group in groups)
        size, op = int(cells[0]), lead.get("redop", "")
        is_cut = len(cells) < starts[-1] + 4 or (not whole and "NCCL" in cells)
        self._progress.last_size, self._progress.last_row_is_cut = size, is_cut
        if not whole or not re.fullmatch(r"-?\d{1,9}", lead.get("root", "0")):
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
                self._table.inexact.append(len(self._table.rows) + sum(e.usable for e in rows))
            rows.append(row)
        algbw, busbw = (cell.replace("N/A", "0") for cell in groups[0][1:3])
        clues = Clues(
            float(algbw),
            float(busbw),
            rounding=max(_rounding(algbw), _rounding(busbw), 0.005),
            reduces=op not in ("", "none"),
            rooted=int(lead.get("root", -1)) >= 0,
            divided=is_divided(size, int(cells[1]), cells[2]),
            in_place_unchecked=groups[0][3] != "N/A" and groups[-1][3] == "N/A",
        )
        self._table.add(rows, clues, self._log)


def read_nccl_text(
    lines: list[str], crashes: set[str], log: Log, ranks: int | None, hosts: int | None
) -> None:
    """Adds the runs in `lines` to `log`. `crashes` are the lines that report a crash."""
    for stream in _streams(lines):
        reader = _Reader(log, ranks, hosts)
        for line in stream:
            reader.read(line, line in crashes)
        reader.finish()
