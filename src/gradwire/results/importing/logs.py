"""From the bytes that someone pasted or saved to a result."""

import codecs
import re
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.results.importing.nccl_json import read_nccl_json
from gradwire.results.importing.nccl_text import read_nccl_text
from gradwire.results.importing.osu import read_osu
from gradwire.results.importing.runs import Log, as_result
from gradwire.results.schema import Result
from gradwire.system.files import parse_json, read_at_most

_LARGEST = 64 * 2**20
_FIX = "give the output of nccl-tests, rccl-tests or an OSU benchmark, with its header"
# No line of a table is this long, and the patterns need not be tried on one that is.
_LONGEST_LINE = 2000
_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
# What `docker logs -t`, `kubectl logs` and CI systems put before a line.
_TIME = re.compile(r"\[?[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}[0-9.,+:Z-]*\]?")


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[:400].count(0) * 3 > len(data[:400]) and data[:2] != b"\0\0":
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding, errors="replace")


def _lines(text: str) -> list[str]:
    lines = (line for line in _COLOUR.sub("", text).splitlines() if len(line) < _LONGEST_LINE)
    return [" ".join(_TIME.sub("", line).split()) for line in lines]


def parse_log(data: bytes, name: str, ranks: int | None, hosts: int | None) -> Result:
    """`ranks` and `hosts` are for the runs that do not say."""
    text, log = _decoded(data), Log()
    if re.match(r'\s*\{\s*["}]', text):
        read_nccl_json(parse_json(text, name, _FIX), name, log, ranks, hosts)
    else:
        lines = _lines(text)
        read_nccl_text(lines, log, ranks, hosts)
        read_osu(lines, log, ranks, hosts)
    result = as_result(log)
    if not result.measurements:
        said = "".join(f" {note}" for note in result.workload["notes"]).rstrip(".")
        raise UsageError(f"{name} has no rows that can be imported{'.' * bool(said)}{said}; {_FIX}")
    return result


def import_log(path: Path | None, ranks: int | None, hosts: int | None) -> Result:
    """None is standard input."""
    data = read_at_most(path, _LARGEST, f"{_FIX}, less any NCCL INFO lines if it is too large")
    return parse_log(data, str(path or "standard input"), ranks, hosts)
