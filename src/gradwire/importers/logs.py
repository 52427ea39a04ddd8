"""Turns the bytes of a saved or pasted log into a result."""

import json
import re
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.importers.crashes import crash_lines, describe_crash
from gradwire.importers.lines import clean_lines
from gradwire.importers.nccl_json import read_nccl_json
from gradwire.importers.nccl_text import read_nccl_text
from gradwire.importers.osu import read_osu
from gradwire.importers.rccl_json import read_rccl_json
from gradwire.importers.runs import Log, as_result
from gradwire.results.schema import Result
from gradwire.system.files import parse_json, read_at_most

_LARGEST = 64 * 2**20
_FIX = "give the output of nccl-tests, rccl-tests or an OSU benchmark, with its header"
# Text with none of these words is refused without being split into lines.
_SIGNS_OF_A_RUN = ("algbw", "algBw", "AlgBw", "Algbw", "nThread", "Collective test", "OSU", "Test ")
# A file that was emptied while a job was writing to it starts with zeros.
_HOLE = re.compile(rb"\A\0{4,}")


def _read_text(text: str, name: str, log: Log, ranks: int | None, hosts: int | None) -> None:
    lines = clean_lines(text, name)
    if crashes := crash_lines(lines):
        log.failures.append(describe_crash([line for line in lines if line in crashes]))
    read_nccl_text(lines, crashes, log, ranks, hosts)
    read_osu(lines, crashes, log, ranks, hosts)


def parse_log(data: bytes, name: str, ranks: int | None, hosts: int | None) -> Result:
    """Reads a log of any supported tool. `ranks` and `hosts` are for the runs that do not say.

    The result has no measurements only if the log shows that its runs crashed or hung.
    """
    data = _HOLE.sub(b"", data)
    text, log = data.decode(json.detect_encoding(data), errors="replace"), Log()
    # JSON that was copied from an issue or a chat still has its code fence.
    text = text.strip().strip("`").removeprefix("json").strip()
    if re.match(r'\[\s*+\{\s*+"', text):
        read_rccl_json(parse_json(text, name, _FIX), name, log, ranks, hosts)
    elif re.match(r'\{"(?:numCycle|name)":', text):
        # Earlier rccl-tests wrote a record on each line, with no array around them.
        records = re.sub(r"\}\s*+\{", "},{", text)
        read_rccl_json(parse_json(f"[{records}]", name, _FIX), name, log, ranks, hosts)
    elif re.match(r'\{\s*+["}]', text):
        read_nccl_json(parse_json(text, name, _FIX), name, log, ranks, hosts)
    elif any(word in text for word in _SIGNS_OF_A_RUN):
        _read_text(text, name, log, ranks, hosts)
    result = as_result(log)
    if result.complete and not result.measurements:
        notes = " ".join(result.workload["notes"])
        why = f". {notes}" if notes else f"; {_FIX}."
        if (log.runs or log.broken) and re.search(r"[0-9],[0-9]", text):
            why += " If its numbers have commas, write them as the tool did: 1024 and 11.50."
        raise UsageError(f"{name} has no rows that can be imported{why}")
    return result


def import_log(path: Path | None, ranks: int | None, hosts: int | None) -> Result:
    """Reads the log in a file, or on standard input if `path` is None."""
    data = read_at_most(path, _LARGEST, f"{_FIX}, less any NCCL INFO lines if it is too large")
    return parse_log(data, str(path or "standard input"), ranks, hosts)
