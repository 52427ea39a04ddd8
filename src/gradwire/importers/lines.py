"""Splits a log into lines, without what terminals, launchers and Markdown add to them."""

import re
from itertools import islice

from gradwire.errors import UsageError

_MOST_LINES = 1_000_000
# No line of a table is this long, and the patterns need not be tried on one that is.
_LONGEST_LINE = 2000
# Apart from the echo of Ctrl-C, no line under six characters means anything to the readers.
_LINE = re.compile(r"\S[^\n\r\v\f\x85\u2028\u2029]{5,}|\^C")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_HAS_TIME = re.compile(r":[0-9][0-9]:")
_TIME = re.compile(
    # From `docker logs -t`, `kubectl logs` and CI systems.
    r"\[?[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}[0-9.,+:Z-]*\]?"
    # From `mpirun --timestamp-output`.
    r"|\[?(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) \w{3} [ 0-9]?[0-9] [0-9:]{8} [0-9]{4}\]?"
)
# Open MPI's `[1,0]<stdout>:`, the `[0]` of MPICH and Intel MPI, and srun's `0:`.
_OPEN_MPI_TAG = re.compile(r"(?:\[[^\[\] ]{1,80}\]){0,2}<std(?:out|err)>:")
_OTHER_TAG = re.compile(r"(\[[^\[\] ]{1,80}\]:?|[0-9]{1,7}:) ")
_TABLE_MARKUP = str.maketrans(dict.fromkeys("|│┃*`\\", " "))


def _without_inner_tags(line: str) -> str:
    """Removes a launcher's tags from inside a line, and keeps the first, which names the job.

    A launcher tags each piece of output that it receives, and nccl-tests prints a row in pieces.
    """
    if "<std" in line and (tag := _OPEN_MPI_TAG.search(line)):
        return f"{line[: tag.end()]} {_OPEN_MPI_TAG.sub(' ', line[tag.end() :])}"
    if tag := _OTHER_TAG.match(line):
        return tag[0] + line[tag.end() :].replace(tag[0], " ")
    return line


def _clean_line(line: str) -> str:
    """Removes colour codes, timestamps, table markup, repeated tags and extra spaces."""
    if "\x1b" in line:
        line = COLOUR_CODE.sub("", line)
    if _HAS_TIME.search(line):
        line = _TIME.sub(" ", line).lstrip()
    if "|" in line or "│" in line or "┃" in line:
        line = line.translate(_TABLE_MARKUP)
    return " ".join(_without_inner_tags(line).split())


def clean_lines(text: str, name: str) -> list[str]:
    """Returns the lines that could matter to a reader, with single spaces between their words."""
    lines = [match[0] for match in islice(_LINE.finditer(text), _MOST_LINES + 1)]
    if len(lines) > _MOST_LINES:
        raise UsageError(
            f"{name} has more than {_MOST_LINES:,} lines; remove any NCCL INFO lines, or import "
            "its runs one at a time"
        )
    return [_clean_line(line) for line in lines if len(line) < _LONGEST_LINE]
