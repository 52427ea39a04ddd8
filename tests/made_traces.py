"""Imports made-up files, and gives the tests the made-up GPU job of the benchmarks."""

import json
import sys

from made_up import command
from support import ROOT

from gradwire import load_result

sys.path.append(str(ROOT / "benchmarks"))

from gpu_trace import MadeUpJob

__all__ = ["MadeUpJob", "imported", "named", "refusal", "write_json"]


def write_json(content, path):
    path.write_text(json.dumps(content))
    return path


def imported(folder, *words, status=0):
    """Runs `import`, and returns the result that it wrote, and its output."""
    found, out, errors = command("import", *words, "--out", folder / ".result.json")
    assert found == status, errors
    return load_result(folder / ".result.json"), out


def refusal(*words):
    """Returns the message with which `import` refuses these files."""
    status, out, errors = command("import", *words)
    assert (status, out) == (2, ""), errors
    return errors


def named(result):
    return [(each.id, [*each.ranks]) for each in result.findings]
