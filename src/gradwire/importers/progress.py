"""Tells from nccl-tests' opening and closing lines whether each run got to its end.

A run that hangs or is killed often prints no error. A table that was pasted without its closing
lines looks much the same, so a run counts as unfinished only if rows are seen to be missing.
"""

import re
from dataclasses import dataclass, field

from gradwire.importers.runs import INT
from gradwire.units import format_size

_SWEEP = re.compile(rf"maxBytes ({INT}) step: ({INT}) ?\((factor|bytes)\)")
_REDUCED = re.compile(rf"Reducing maxBytes to ({INT})")
_POSSIBLE_CAUSES = "It crashed, hung or was killed, or the log was cut short."


@dataclass
class Progress:
    """Tracks how far one table has got. Jobs that print at the same time may share a table."""

    # The program of each `nThread` line, or None where the log does not name it.
    started: list[str | None] = field(default_factory=list)
    # The program of each `Collective test starting` line.
    announced: list[str | None] = field(default_factory=list)
    headers: int = 0
    footers: int = 0
    last_size: int | None = None
    last_row_is_cut: bool = False
    _max_bytes: int = 0
    _factor: int = 1
    _increment: int = 0

    def read_sweep(self, line: str) -> None:
        """Takes the largest size and the step from a line that mentions `maxBytes`."""
        if match := _SWEEP.search(line):
            self._max_bytes, step = int(match[1]), int(match[2])
            self._factor, self._increment = (step, 0) if match[3] == "factor" else (1, step)
        elif match := _REDUCED.search(line):
            self._max_bytes = int(match[1])

    @property
    def programs(self) -> list[str | None]:
        """Returns the program of each run that began. Older versions do not announce their runs."""
        return max(self.announced, self.started, key=len)

    def never_printed(self) -> list[str]:
        """Returns a sentence for each run that began and has no row."""
        silent = self.programs
        if self.last_size is not None or self.footers:
            silent = silent[: max(len(silent) - max(self.headers, self.footers), 0)]
        return [describe_silent_run(_run_name(program)) for program in silent]

    def stopped_early(self, program: str | None) -> str | None:
        """Returns a sentence if the table has rows but lacks its last ones."""
        if self.footers or self.last_size is None:
            return None
        name, size = _run_name(program), format_size(self.last_size)
        if self.last_row_is_cut:
            return f"{name} stops in the middle of its row for {size}. {_POSSIBLE_CAUSES}"
        if self.last_size < self.last_size * self._factor + self._increment <= self._max_bytes:
            end = format_size(self._max_bytes)
            return f"{name} stops after {size}, in a sweep up to {end}. {_POSSIBLE_CAUSES}"
        return None


def describe_silent_run(name: str) -> str:
    """Returns the sentence about a run that began and has no row."""
    return f"{name} started and never printed a row. {_POSSIBLE_CAUSES}"


def _run_name(program: str | None) -> str:
    return f"{program}_perf" if program else "A run"
