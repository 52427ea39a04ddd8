"""Runs a benchmark for the command line, with its progress bar, result file and tables."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import GradwireError, UnavailableError
from gradwire.harness.backends import BackendSelection, Chooser, select_backends
from gradwire.harness.benchmark import Benchmark
from gradwire.harness.cases import PoolFactory, Schedule
from gradwire.harness.coordinator import Coordinator, ProgressCallback, SampleCallback
from gradwire.harness.profiling import find_py_spy
from gradwire.launch.config import LaunchConfig
from gradwire.options.flags import BenchFlags
from gradwire.options.outputs import checked_folder
from gradwire.render.findings import all_findings
from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part
from gradwire.render.tensorboard import write_events
from gradwire.render.terminal import render, show
from gradwire.results.schema import Result, has_failed
from gradwire.system.files import save_json
from gradwire.system.imports import missing
from gradwire.system.machine import describe_machine
from gradwire.system.messages import print_message
from gradwire.tracing.chrome_trace import TracedCase, chrome_trace


@contextmanager
def _progress_bar() -> Iterator[ProgressCallback]:
    """Yields a callback that moves a bar on a terminal, and elsewhere prints each new stage."""
    console = Console(stderr=True)
    last = ""

    def log(doing: str, _: float) -> None:
        nonlocal last
        if (stage := doing.partition(",")[0]) != last:
            last = stage
            print_message(stage)

    if not console.is_terminal:
        yield log
        return
    columns = TextColumn("{task.description:<22}", markup=False), BarColumn(), TimeElapsedColumn()
    # The bar is redrawn only between turns, since its own thread would take a core from the ranks.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, done: bar.update(task, description=doing, completed=done, refresh=True)


class Run:
    """Holds one command's ranks, its result, and the files that the result goes to."""

    def __init__(
        self,
        launch: LaunchConfig,
        main_pool: PoolFactory,
        flags: BenchFlags,
        files: dict[str, Path | None],
        started: float,
    ) -> None:
        """Checks that `--logdir` and `--profile` can work. The budget counts from `started`."""
        self.launch, self.main_pool, self.flags, self.files = launch, main_pool, flags, files
        self._started = started
        environment = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            **describe_machine(),
            "launcher": launch.launcher,
            "link_bytes_per_second": launch.link,
            "link_ports": launch.link_ports,
            **launch.emulation(),
        }
        self.result = Result(complete=False, environment=environment, measurements=[])
        self.progress: ProgressCallback = lambda doing, done: None
        # With --trace-file, the benchmark adds one traced step of each case.
        self.traced_cases: list[TracedCase] | None = [] if files.get("--trace-file") else None
        self._save_error: GradwireError | None = None
        if flags.logdir and (reason := missing("tensorboard", "TensorBoard", "tensorboard")):
            raise UnavailableError(f"cannot write --logdir: {reason}")
        self._logdir = flags.logdir and checked_folder(flags.logdir, "--logdir")
        self._profiles = None
        if flags.profile:
            find_py_spy()
            name = f"profile-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            self._profiles = checked_folder((self._logdir or Path()) / name, "--profile's folder")

    def backends(
        self, offered: Sequence[str] = (*BACKENDS,), own: Mapping[str, Chooser] | None = None
    ) -> BackendSelection:
        """Returns the backends that the user named, or else all in `offered` that can run."""
        return select_backends(self.launch, self.main_pool, self.flags, offered, own)

    def schedule(self, seconds: float, warm_ups: int = 0) -> Schedule:
        """Returns the schedule for the user's `--budget`, or else for `seconds` a launch.

        A user's budget is kept if at all possible, so it guarantees only 3 rounds. The default
        budget is overrun if it has to be, for the 8 rounds that a useful interval needs.
        """
        flags = self.flags
        budget, rounds = (flags.budget, 3) if flags.budget else (seconds * flags.launches, 8)
        return Schedule(budget, self._started, rounds, flags.launches, flags.iters, warm_ups)

    def note(self, text: str) -> None:
        """Adds a sentence to the notes that are shown under the result's table."""
        self.result.workload.setdefault("notes", []).append(text)

    def save(self) -> None:
        """Writes the result so far. Errors are deferred, so a full disk does not end the run."""
        try:
            self._save_error = None
            if out := self.files["--out"]:
                save_json(self.result, out)
        except GradwireError as error:
            self._save_error = error

    @property
    def _has_samples(self) -> bool:
        return any(row.samples and row.seconds for row in self.result.measurements)

    @contextmanager
    def recording(
        self, reports: Sequence[ReportSpec], shown: Callable[[Result], list[Part]] | None = None
    ) -> Iterator[None]:
        """Shows a progress bar, and saves and prints what was measured, however the block ends.

        `shown` replaces the usual tables. An error in saving is raised only after they are printed.
        """
        result, ended = self.result, False
        try:
            with _progress_bar() as self.progress:
                yield
            ended = True
        finally:
            # A run that measured nothing must not replace an earlier one's file.
            if ended or result.complete or self._has_samples:
                result.findings = all_findings(result, reports)
                self.save()
                show(shown(result) if shown else render(result, reports))
        if self._save_error:
            raise self._save_error

    def stage_progress(self, stage: str, whole: Schedule) -> ProgressCallback:
        """Returns the callback for one stage of a longer run, whose bar follows the budget."""
        return lambda doing, _: self.progress(f"{stage}, {doing}", whole.share_spent())

    def measure(
        self,
        bench: Benchmark,
        schedule: Schedule,
        progress: ProgressCallback,
        sampled: SampleCallback | None = None,
    ) -> None:
        """Times the benchmark's cases, and adds their rows to the result."""
        result, pools, profiles = self.result, bench.factories, self._profiles
        Coordinator(
            result, pools, bench.plan, schedule, self.save, progress, sampled, profiles
        ).run()

    def execute(
        self,
        bench: Benchmark,
        schedule: Schedule,
        reports: Sequence[ReportSpec] = (),
        sampled: SampleCallback | None = None,
    ) -> int:
        """Runs one benchmark, writes and prints its outputs, and returns the exit status."""
        try:
            with self.recording(reports):
                self.measure(bench, schedule, self.progress, sampled)
                self.result.complete = True
        finally:
            if self._logdir and self._has_samples:
                write_events(self.result, self._logdir)
            if self._profiles and self._profiles.exists():
                print_message(f"flame graphs are in {self._profiles}")
            elif self._profiles and self.result.measurements:
                print_message("no flame graphs, as the run ended too soon")
        if self.traced_cases and (trace_file := self.files["--trace-file"]):
            save_json(chrome_trace(self.traced_cases), trace_file)
        return int(has_failed(self.result))
