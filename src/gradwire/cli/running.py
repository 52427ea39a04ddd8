"""Running a benchmark from the command line: the progress bar, the file and the table."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from gradwire.bench.coordinator import Case, Coordinator, Schedule
from gradwire.errors import GradwireError
from gradwire.report.terminal import render
from gradwire.results.files import save_result
from gradwire.results.schema import Result
from gradwire.system.machine import describe_machine


class _Saver:
    """A disk that fills up costs the file, but not the run or its table."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.error: GradwireError | None = None

    def __call__(self, result: Result) -> None:
        try:
            self.error = None
            if self._path:
                save_result(result, self._path)
        except GradwireError as error:
            self.error = error


def _reporter(bar: Progress) -> Callable[[str, float], None]:
    task = bar.add_task("", total=1)
    last = ""

    def report(doing: str, done: float) -> None:
        nonlocal last
        if bar.console.is_terminal:
            bar.update(task, description=doing, completed=done, refresh=True)
        elif (stage := doing.partition(",")[0]) != last:  # a log gets one line per stage
            last = stage
            bar.console.print(f"gradwire: {stage}", highlight=False)

    return report


def show(result: Result) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:  # a file or a pipe has no edge to wrap at
        console.width = 200
    for part in render(result):
        console.print(part, soft_wrap=not console.is_terminal and isinstance(part, Text))


def run_and_show(result: Result, cases: list[Case], schedule: Schedule, out: Path | None) -> int:
    """Returns the exit status."""
    started = datetime.now(UTC).isoformat(timespec="seconds")
    result.environment |= {"started": started, **describe_machine()}
    save = _Saver(out)
    console = Console(stderr=True)
    # Redrawn between turns only: a thread of its own would take a core from the ranks.
    bar = Progress(
        TextColumn("{task.description:<22}"),
        BarColumn(),
        TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    try:
        with bar:
            Coordinator(result, cases, schedule, save, _reporter(bar)).run()
    finally:
        if result.complete or any(each.seconds for each in result.measurements):
            show(result)
    if save.error:
        raise save.error
    return int(any(each.status == "failed" for each in result.measurements))
