"""Runs `gradwire` commands for the benchmark scripts, reads their results and prints tables."""

import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import gradwire
from gradwire.results.schema import Measurement


def parse_arguments(sections: Collection[str]) -> tuple[str, Path]:
    """Returns a script's arguments: a section, and a folder that is temporary if none is given."""
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in sections:
        sys.exit(f"usage: python {sys.argv[0]} {'|'.join(sections)} [FOLDER]")
    folder = Path(sys.argv[2] if len(sys.argv) > 2 else tempfile.mkdtemp(prefix="gradwire-"))
    folder.mkdir(parents=True, exist_ok=True)
    return sys.argv[1], folder


def run_gradwire(line: str, *more: object) -> subprocess.CompletedProcess[str]:
    """Runs `gradwire` with the words of `line`, and then `more`, whose items may hold spaces."""
    words = [sys.executable, "-m", "gradwire", *line.split(), *map(str, more)]
    return subprocess.run(words, capture_output=True, text=True, timeout=1800, check=False)


def run_or_exit(line: str, *more: object) -> str:
    """Runs `gradwire` and returns its output, or exits with that output if it fails."""
    run = run_gradwire(line, *more)
    if run.returncode:
        sys.exit(f"gradwire {line} failed:\n{run.stdout}{run.stderr}")
    return run.stdout


def measure_to(out: Path, line: str) -> Path:
    """Runs a benchmark command into the file `out`, unless that holds a complete result."""
    if not (out.exists() and gradwire.load_result(out).complete):
        print(f"gradwire {line}", file=sys.stderr)
        run_or_exit(line, "--out", out)
    return out


def load_rows(path: Path) -> list[Measurement]:
    """Returns the measurements of a result file that neither failed nor were skipped."""
    return [row for row in gradwire.load_result(path).measurements if row.status == "ok"]


def print_table(titles: list[str], lines: list[list[object]]) -> None:
    """Prints a Markdown table."""
    for cells in (titles, ["---"] * len(titles), *lines):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()
