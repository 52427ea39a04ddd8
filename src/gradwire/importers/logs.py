"""Turns the bytes of a saved or pasted log into a result."""

import json
import re

from gradwire.errors import UsageError
from gradwire.importers.crashes import crash_lines, describe_crash
from gradwire.importers.lines import clean_lines
from gradwire.importers.nccl_json import read_nccl_json
from gradwire.importers.nccl_text import read_nccl_text
from gradwire.importers.osu import read_osu
from gradwire.importers.rccl_json import read_rccl_json
from gradwire.importers.runs import Log, as_result
from gradwire.results.schema import Result
from gradwire.system.files import parse_json
from gradwire.units import format_size

MOST_LOG_BYTES = 64 * 2**20
_FIX = (
    "give the output of nccl-tests, rccl-tests or an OSU benchmark, with its header, or a profiler "
    "trace, a flight-recorder dump or a log with NCCL_DEBUG=INFO"
)
# Text with none of these words is refused without being split into lines.
_RUN_KEYWORDS = ("algbw", "algBw", "AlgBw", "Algbw", "nThread", "Collective test", "OSU", "Test ")


class NoRowsError(UsageError):
    """Says that a log has no table of a benchmark."""


def too_large_for_a_log(name: str) -> UsageError:
    return UsageError(
        f"cannot read {name}: it is larger than {format_size(MOST_LOG_BYTES)}; {_FIX}"
    )


def _read_text(text: str, log: Log) -> None:
    """Adds the runs and the crashes in a plain-text log to `log`."""
    lines = clean_lines(text, log.name)
    if crashes := crash_lines(lines):
        log.failures.append(describe_crash([line for line in lines if line in crashes]))
    read_nccl_text(lines, crashes, log)
    read_osu(lines, crashes, log)


def parse_log(data: bytes, name: str, ranks: int | None, hosts: int | None) -> Result:
    """Reads a log of any supported tool. `ranks` and `hosts` are for the runs that do not say.

    The result has no measurements only if the log shows that its runs crashed or hung.
    """
    log = Log(name, ranks, hosts)
    # A file that was truncated while a job was writing to it starts with zero bytes.
    data = data.lstrip(b"\0")
    # The standard library tells UTF-8 from UTF-16, with or without a byte order mark. A stray byte
    # becomes U+FFFD, so it cannot change how the rest of the log is read.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # JSON that was copied from an issue or a chat still has its code fence.
    text = text.strip().strip("`").removeprefix("json").strip()
    if re.match(r'\[\s*+\{\s*+"', text):
        read_rccl_json(parse_json(text, name, _FIX), log)
    elif re.match(r'\{"(?:numCycle|name)":', text):
        # Earlier rccl-tests wrote a record on each line, with no array around them.
        records = re.sub(r"\}\s*+\{", "},{", text)
        read_rccl_json(parse_json(f"[{records}]", name, _FIX), log)
    elif re.match(r'\{\s*+["}]', text):
        read_nccl_json(parse_json(text, name, _FIX), log)
    elif any(word in text for word in _RUN_KEYWORDS):
        _read_text(text, log)
    result = as_result(log)
    if result.complete and not result.measurements:
        notes = " ".join(result.workload["notes"])
        advice = f". {notes}" if notes else f"; {_FIX}."
        if (log.runs or log.broken) and re.search(r"[0-9],[0-9]", text):
            advice += " If its numbers have commas, write them as the tool did: 1024 and 11.50."
        raise NoRowsError(f"{name} has no rows that can be imported{advice}")
    return result
