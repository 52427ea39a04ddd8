"""Reads and validates a result file."""

import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from gradwire.errors import UsageError
from gradwire.results.environment import WorkloadFacts, environment_of
from gradwire.results.schema import FORMAT, Result
from gradwire.results.settings import Settings
from gradwire.system.files import LARGEST_JSON, read_versioned
from gradwire.units import printable

_MAX_DEPTH = 20


def _max_bytes(path: Path) -> int:
    """Returns the size up to which the file is read.

    A file that starts as Gradwire's results do may have any size, since the samples of many ranks
    can be very large, and whatever we wrote has to open.
    """
    with contextlib.suppress(OSError):
        if (size := path.stat().st_size) > LARGEST_JSON:
            with path.open("rb") as file:
                return size if file.read(10) == b'{"format":' else LARGEST_JSON
    return LARGEST_JSON


def load_result(path: str | os.PathLike[str]) -> Result:
    """Reads a file written with `--out`. The attributes are the file's fields."""
    fix = "give a file that gradwire wrote with --out"
    content = read_versioned(Path(path), FORMAT, "result", fix, _max_bytes(Path(path)))
    try:
        result = msgspec.convert(content, Result)
        # The untyped parts are checked too, so that no report meets a field of the wrong type.
        environment_of(result)
        msgspec.convert(result.workload, WorkloadFacts)
        msgspec.convert([row.settings for row in result.measurements], list[Settings])
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"{path} is not a valid result: {printable(str(error))}; {fix}") from None
    return result


def _escaped(value: Any, depth: int = 0) -> Any:
    """Returns JSON data with control characters escaped, and very deep nesting cut off."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict | list) and depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, dict):
        return {printable(key): _escaped(each, depth + 1) for key, each in value.items()}
    return [_escaped(each, depth + 1) for each in value] if isinstance(value, list) else value


def load_for_display(path: Path) -> Result:
    """Reads a result for a report, a comparison or a prediction.

    No name in it can move a terminal's cursor, or start a new line of a report. A setting that
    is null is left out, as it means the same as one that is absent.
    """
    result = load_result(path)
    result.environment, result.workload = _escaped(result.environment), _escaped(result.workload)
    for row in result.measurements:
        for name in ("benchmark", "backend", "settings", "reason", "path", "ddp_options"):
            setattr(row, name, _escaped(getattr(row, name)))
        row.settings = {name: each for name, each in row.settings.items() if each is not None}
        if row.status != "ok":
            row.seconds = None
    return result
