"""Running the command for a benchmark, into a folder that keeps what has been measured."""

import subprocess
import sys
import tempfile
from pathlib import Path

import gradwire


def folder() -> Path:
    """The first argument. Results that are already there are not measured again."""
    path = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="gradwire-"))
    path.mkdir(parents=True, exist_ok=True)
    return path


def command(line: str, *more: object) -> subprocess.CompletedProcess[str]:
    words = [sys.executable, "-m", "gradwire", *line.split(), *map(str, more)]
    return subprocess.run(words, capture_output=True, text=True, timeout=1800, check=False)


def must(line: str, *more: object) -> str:
    run = command(line, *more)
    if run.returncode:
        sys.exit(f"gradwire {line} failed:\n{run.stdout}{run.stderr}")
    return run.stdout


def measured(out: Path, line: str) -> Path:
    if not (out.exists() and gradwire.load_result(out).complete):
        print(f"gradwire {line}", file=sys.stderr)
        must(line, "--out", out)
    return out


def rows(path: Path) -> list:
    return [row for row in gradwire.load_result(path).measurements if row.status == "ok"]


def table(titles: list[str], lines: list[list[object]]) -> None:
    for cells in (titles, ["---"] * len(titles), *lines):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()
