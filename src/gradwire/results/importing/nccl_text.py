"""The tables that nccl-tests and rccl-tests print, of every year since 2019.

Lines come with their white space reduced to single spaces. Patterns search, and do not match from
the start, since launchers put all kinds of prefixes there.
"""

import re

from gradwire.errors import UsageError
from gradwire.results.importing.nccl import Device, Hint, Table, program_in, row_settings
from gradwire.results.importing.runs import NUMBER, WHOLE, Log, Row

_HEADER = re.compile(r"\bsize count type .*\b(?:cpu)?time algbw busbw\b.*")
_OLD_HEADER = re.compile(r"\balgbw busbw res\b")
_ROW = re.compile(rf"(?<![\w.-])({WHOLE} {WHOLE} [a-z][a-z0-9_]*)(?: .*|\S*:.*|$)")
_RANK = re.compile(rf"\bRank ({WHOLE}) (?:Group ({WHOLE}) )?(?:Pid \d+ )?on (\S+)")
_START = re.compile(r"\bnThread \d+ nGpus|Collective test starting|[nr]ccl-tests:? [vV]ersion")
_NETWORK = re.compile(r"NCCL INFO Using network (\w+)")
_FAILED = re.compile(r"(Out of bounds values|Bitwise mismatches) ?: ?\d+ FAILED")
_CRASH = re.compile(r"Test (\w+ )?failure")
_TIMES = ("time", "cputime")


def _streams(lines: list[str]) -> list[list[str]]:
    """Jobs that printed at the same time, told apart by the prefixes of their lines."""
    headed, filled = set(), set()
    for line in lines:
        if found := _HEADER.search(line):
            headed.add(line[: found.start()].rstrip("# "))
        elif found := _ROW.search(line):
            filled.add(line[: found.start()].rstrip())
    if not 1 < len(headed) <= 1024 or not headed <= filled or "" in headed:
        return [lines]
    streams: dict[str, list[str]] = {prefix: [] for prefix in sorted(headed)}
    lengths = sorted({*map(len, headed)}, reverse=True)
    for line in lines:
        if prefix := next((line[:n] for n in lengths if line[:n] in streams), None):
            streams[prefix].append(line)
    return [*streams.values()]


class _Reader:
    def __init__(self, log: Log, ranks: int | None, hosts: int | None) -> None:
        self._log, self._given = log, (ranks, hosts)
        self._table = Table()
        self._columns: list[str] = []
        self._placements = ["out-of-place", "in-place"]
        # The rows that the `error` column of older logs does not show to be exact.
        self._inexact: list[int] = []

    def _begin(self) -> None:
        """At a line that can only come before a run's rows."""
        if self._columns:
            self.close()

    def close(self) -> None:
        self._table.close(self._log, *self._given)
        self._table, self._columns, self._inexact = Table(), [], []

    def read(self, line: str) -> None:
        if _OLD_HEADER.search(line):
            raise UsageError(
                "this log is from nccl-tests before 2019, with a `res` column and times in ms; "
                "run a newer nccl-tests"
            )
        if self._columns and (found := _ROW.search(line)) and "CCL " not in line[: found.start()]:
            self._row(found[0].split())
        elif found := _HEADER.search(line):
            self._header(found[0].split())
        elif found := _RANK.search(line):
            self._begin()
            self._table.devices.append(Device(int(found[1]), int(found[2] or 0), found[3]))
        elif found := _NETWORK.search(line):
            self._table.transport = found[1]
        elif _FAILED.search(line):
            self._table.fail(self._inexact)
        elif _CRASH.search(line):
            self._log.crashed = True
        elif "-place" in line:
            self._placements = re.findall("out-of-place|in-place", line) or self._placements
        elif "Avg bus bandwidth" in line or "test concluded" in line:
            return
        elif "OSU" in line:
            self._begin()
        elif _START.search(line) or ("CCL " not in line and program_in(line)):
            self._begin()
            self._table.collective = program_in(line) or self._table.collective
        if re.search(r"rccl-tests|RCCL version|Instinct", line) and not self._table.rows:
            self._table.tool = "rccl-tests"

    def _header(self, columns: list[str]) -> None:
        if self._table.rows:  # a loop in the program, or a paste that left the ranks out
            before = self._table
            self.close()
            self._table.tool, self._table.collective = before.tool, before.collective
        self._columns = columns
        self._table.cpu_time = "cputime" in columns
        if "proto" in columns:
            self._table.tool = "rccl-tests"

    def _row(self, cells: list[str]) -> None:
        columns = self._columns
        if "redop" in columns:
            at = columns.index("redop")
            if len(cells) > at and not cells[at][0].isalpha():
                cells.insert(at, "")
        starts = [index for index, name in enumerate(columns) if name in _TIMES]
        lead = dict(zip(columns[: starts[0]], cells, strict=False))
        groups = [cells[start : start + 4] for start in starts]
        whole = all(len(group) == 4 for group in groups) and all(
            re.fullmatch(rf"{NUMBER}|N/A|-?nan|inf", cell) for group in groups for cell in group
        )
        if not whole or not re.fullmatch(r"-?\d{1,9}", lead.get("root", "0")):
            self._log.broken += 1
            return
        size, op = int(cells[0]), lead.get("redop", "")
        placements = self._placements if len(groups) == 1 else ["out-of-place", "in-place"]
        counts_wrong = "#wrong" in columns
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
                self._inexact.append(len(self._table.rows) + sum(each.usable for each in rows))
            rows.append(row)
        algbw, busbw = (float(cell.replace("N/A", "0")) for cell in groups[0][1:3])
        hint = Hint(algbw, busbw, op not in ("", "none"), int(lead.get("root", -1)) >= 0)
        self._table.add(rows, hint, self._log)


def read_nccl_text(lines: list[str], log: Log, ranks: int | None, hosts: int | None) -> None:
    for stream in _streams(lines):
        reader = _Reader(log, ranks, hosts)
        for line in stream:
            reader.read(line)
        reader.close()
