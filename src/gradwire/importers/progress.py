"""Tells from nccl-tests' opening and closing lines whether each run got to its end.

A run that hangs or is killed often prints no error. A table that was pasted without its closing
lines looks much the same, so a run counts as unfinished only if rows are seen to be missing.
"""

import re
from dataclasses import dataclass, field

from gradwire.importers.runs import WHOLE
from gradwire.units import format_size

_SWEEP = re.compile(rf"maxBytes ({WHOLE}) step: ({WHOLE}) ?\((factor|bytes)\)")
_REDUCED = re.compile(rf"Reducing maxBytes to ({WHOLE})")
_WHY = "It crashed, hung or was killed, or the log was cut short."


@dataclass
class Progress:
    """How far one table has got. Jobs that print at the same time may share a table."""

    # The program of each `nThread` line, or None where the log does not name it.
    started: list[str | None] = field(default_factory=list)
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
        if found := _SWEEP.search(line):
            step = int(found[2])
            self._max_bytes = int(found[1])
            self._factor, self._increment = (step, 0) if found[3] == "factor" else (1, step)
        elif found := _REDUCED.search(line):
            self._max_bytes = int(found[1])

    @property
    def programs(self) -> list[str | None]:
        """The runs that began. Older versions print no `Collective test starting`."""
        return max(self.announced, self.started, key=len)

    def never_printed(self) -> list[str]:
        """Returns a sentence for each run that began and has no row."""
        silent = self.programs
        if self.last_size is not None or self.footers:
            silent = silent[: max(len(silent) - max(self.headers, self.footers), 0)]
        return [f"{_name(each)} started and never printed a row. {_WHY}" for each in silent]

    def stopped_early(self, program: str | None) -> str | None:
        """Returns a sentence if the table has rows but lacks its last ones."""
        if self.footers or self.last_size is None:
            return None
        name, size = _name(program), format_size(self.last_size)
        if self.last_row_is_cut:
            return f"{name} stops in the middle of its row for {size}. {_WHY}"
        if self.last_size < self.last_size * self._factor + self._increment <= self._max_bytes:
            end = format_size(self._max_bytes)
            return f"{name} stops after {size}, in a sweep up to {end}. {_WHY}"
        return None


def _name(program: str | None) -> str:
    return f"{program}_perf" if program else "A run"
