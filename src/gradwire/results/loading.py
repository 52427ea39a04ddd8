"""Reading a result file."""

import os
from pathlib import Path

import msgspec

from gradwire.errors import UsageError
from gradwire.results.schema import FORMAT, Result
from gradwire.system.files import read_versioned


def load_result(path: str | os.PathLike[str]) -> Result:
    """Reads a file written with `--out`. The attributes are the file's fields."""
    fix = "give a file that gradwire wrote with --out"
    content = read_versioned(Path(path), FORMAT, "result", fix)
    try:
        return msgspec.convert(content, Result)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} is not a valid result: {error}; {fix}") from None
