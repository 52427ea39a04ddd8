"""Runs a benchmark for the command line, with its progress bar, result file and tables."""

import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gradwire.errors import GradwireError, UnavailableError
from gradwire.harness.cases import Case, PoolFactory, Schedule
from gradwire.harness.coordinator import Coordinator, ProgressCallback, SampleCallback
from gradwire.harness.launching import LaunchContext
from gradwire.harness.profiling import find_py_spy
from gradwire.harness.request import Request
from gradwire.launch.topology import Topology
from gradwire.options.outputs import checked_folder
from gradwire.render.findings import all_findings
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part
from gradwire.render.tensorboard import write_events
from gradwire.render.terminal import render, show
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement, Result, has_failed
from gradwire.results.settings import settings_of
from gradwire.system.files import save_json
from gradwire.system.imports import missing
from gradwire.system.machine import describe_machine
from gradwire.units import format_seconds


class _Saver:
    """Saves a result, and holds back any error, so that a full disk costs only the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.error: GradwireError | None = None

    def __call__(self, result: Result) -> None:
        try:
            self.error = None
            if self._path:
                save_json(result, self._path)
        except GradwireError as error:
            self.error = error


@contextmanager
def _progress_bar() -> Iterator[ProgressCallback]:
    """Yields a callback that moves a bar on a terminal, and elsewhere prints each new stage."""
    console = Console(stderr=True)
    last = ""

    def log(doing: str, _: float) -> None:
        nonlocal last
        if (stage := doing.partition(",")[0]) != last:
            last = stage
            print(f"gradwire: {stage}", file=sys.stderr)

    if not console.is_terminal:
        yield log
        return
    columns = TextColumn("{task.description:<22}", markup=False), BarColumn(), TimeElapsedColumn()
    # The bar is redrawn only between turns, since its own thread would take a core from the ranks.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=done, refresh=True)


def new_result(context: LaunchContext, workload: dict[str, Any] | None = None) -> Result:
    """Returns a result with no measurements yet, which describes this machine and the launch."""
    launch = context.launch
    environment = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        **describe_machine(),
        "launcher": launch.launcher,
        "link_bytes_per_second": launch.link,
        "link_ports": launch.link_ports,
        **launch.emulation(),
    }
    return Result(complete=False, environment=environment, workload=workload or {}, measurements=[])


def _has_samples(result: Result) -> bool:
    return any(row.samples and row.seconds for row in result.measurements)


@contextmanager
def recording(
    result: Result,
    out: Path | None,
    reports: Sequence[ReportSpec],
    shown: Callable[[Result], list[Part]] | None = None,
) -> Iterator[tuple[Callable[[Result], None], ProgressCallback]]:
    """Yields a function that saves the result, and the callback of a progress bar.

    However the run ends, what it measured is then saved and printed. `shown` replaces the usual
    tables. An error in saving is raised only after that.
    """
    save, ended = _Saver(out), False
    try:
        with _progress_bar() as progress:
            yield save, progress
        ended = True
    finally:
        # A run that measured nothing must not replace an earlier one's file.
        if ended or result.complete or _has_samples(result):
            result.findings = all_findings(result, reports)
            save(result)
            show(shown(result) if shown else render(result, reports))
    if save.error:
        raise save.error


def print_steps(every: int | None, measurement: Measurement, new_samples: int) -> None:
    """Prints the time of each of the row's newest steps whose number is a multiple of `every`."""
    if every is None:
        return
    times = [time for turn in measurement.samples[-1] for time in turn]
    for number, time in list(enumerate(times, start=1))[-new_samples:]:
        if number % every == 0:
            step = format_seconds(time * (settings_of(measurement).iters_per_step or 1))
            print(f"gradwire: {name_of(measurement)}, step {number}: {step}", file=sys.stderr)


def schedule_of(request: Request, seconds: float, warm_ups: int = 0) -> Schedule:
    """Returns the schedule for the user's `--budget`, or else for `seconds` a launch.

    A user's budget is kept if at all possible, so it guarantees only 3 rounds. The default budget
    is overrun if it has to be, for the 8 rounds that a useful interval needs.
    """
    budget, rounds = (request.budget, 3) if request.budget else (seconds * request.launches, 8)
    return Schedule(budget, request.started, rounds, request.launches, request.iters, warm_ups)


@dataclass(frozen=True)
class Run:
    """Holds the result of one benchmark's run, and the places that its outputs go to."""

    result: Result
    reports: Sequence[ReportSpec]
    out: Path | None
    logdir: Path | None
    profiles: Path | None
    sampled: SampleCallback | None

    @classmethod
    def checked(
        cls,
        request: Request,
        context: LaunchContext,
        reports: Sequence[ReportSpec],
        out: Path | None,
        workload: dict[str, Any] | None = None,
        sampled: SampleCallback | None = None,
    ) -> "Run":
        """Returns a new run, after checking that `--logdir` and `--profile` can work."""
        logdir = profiles = None
        if request.logdir:
            if reason := missing("tensorboard", "TensorBoard", "tensorboard"):
                raise UnavailableError(f"cannot write --logdir: {reason}")
            logdir = checked_folder(request.logdir, "--logdir")
        if request.profile:
            find_py_spy()
            name = f"profile-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            profiles = checked_folder((logdir or Path()) / name, "--profile's folder")
        return cls(new_result(context, workload), reports, out, logdir, profiles, sampled)

    def show(
        self, sources: list[PoolFactory], plan: Callable[[Topology], list[Case]], schedule: Schedule
    ) -> int:
        """Runs the benchmark, writes and prints its outputs, and returns the exit status."""
        result = self.result
        try:
            with recording(result, self.out, self.reports) as (save, progress):
                Coordinator(
                    result, sources, plan, schedule, save, progress, self.sampled, self.profiles
                ).run()
        finally:
            if self.logdir and _has_samples(result):
                write_events(result, self.logdir)
            if self.profiles and self.profiles.exists():
                print(f"gradwire: flame graphs are in {self.profiles}", file=sys.stderr)
            elif self.profiles and result.measurements:
                print("gradwire: no flame graphs, as the run ended too soon", file=sys.stderr)
        return int(has_failed(result))
