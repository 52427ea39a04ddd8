"""Runs the stages of a survey: the doctor, and then each benchmark."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gradwire.benchmarks.allreduce.cases import AllReduce
from gradwire.benchmarks.doctor.links import check_links
from gradwire.benchmarks.matmul.cases import Matmul, Shape
from gradwire.benchmarks.train.cases import Train, usable_strategies
from gradwire.benchmarks.train.configs import auto_backend, configs, torch_backend
from gradwire.benchmarks.transfer.cases import Transfer
from gradwire.comm.algorithms.spec import parse_spec
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendSelection
from gradwire.harness.benchmark import Benchmark
from gradwire.harness.cases import PoolFactory, Schedule
from gradwire.harness.run import Run
from gradwire.harness.workload import Workload
from gradwire.launch.pool import Pool
from gradwire.models.replicas import check_trainable
from gradwire.training.plan import Plan

_STRATEGIES = ["ps", "allreduce", "ddp", "none"]
_COUNTS = [2**8, 2**13, 2**18, 2**22]
_SHAPES = [Shape(batch, 1024, 1024) for batch in (1, 16, 256)]
# Each stage's share of the time that is left when it begins.
_SHARES = {"transfer": 0.1, "matmul": 0.1, "all-reduce": 0.2, "training": 0.85}
# The benchmarks whose rows come first in the result.
_ROW_ORDER = {"train": 0, "allreduce": 1}


@dataclass
class Survey:
    """Checks the hosts, and then runs each benchmark briefly, all into the run's one result."""

    run: Run
    selection: BackendSelection
    workload: Workload
    batch: int
    schedule: Schedule

    def measure(self) -> None:
        """Runs every stage. The result stays incomplete if a host cannot be reached."""
        progress = self.run.stage_progress("doctor", self.schedule)
        with ExitStack() as stack:
            progress("starting ranks", 0)
            pool = stack.enter_context(self.selection.main_pool.start())
            if not check_links(self.run, pool, progress):
                return
            strategies = self._strategies(pool)
            if self.schedule.launches == 1:
                self.selection = self.selection.with_main_pool(PoolFactory.holding(pool))
            else:
                stack.close()
            common = self.run.launch, self.selection
            specs = [parse_spec("native", self.run.launch.ranks)]
            self._stage("transfer", lambda: Transfer(*common, "int32", _COUNTS))
            self._stage("matmul", lambda: Matmul(*common, _SHAPES))
            self._stage("all-reduce", lambda: AllReduce(*common, [self.workload], specs, [None]))
            if strategies:
                self._stage("training", lambda: self._training(strategies))
        self.run.result.complete = True

    def _strategies(self, pool: Pool) -> list[str]:
        """Returns the strategies that can train the model, and notes why any cannot."""
        model = self.workload.settings.model
        try:
            check_trainable(model, self.workload.trainable)
        except UsageError as error:
            self.run.note(f"Left out training: {error}.")
            return []
        return usable_strategies(self.run, pool, model, _STRATEGIES)

    def _training(self, strategies: list[str]) -> Train:
        """Returns the training benchmark, on the backend that a default `Plan` would choose."""
        launch, selection = self.run.launch, self.selection
        auto = [each for each in selection.choices if each.backend == auto_backend(launch)]
        selection = replace(selection, choices=auto or selection.choices[:1])
        tried = configs(selection, strategies, [Plan()], [launch.ranks], torch_backend(launch))
        return Train(launch, selection, self.workload, tried, self.batch)

    def _stage(self, name: str, make: Callable[[], Benchmark]) -> None:
        """Runs one benchmark, or leaves it out if it does not fit the ranks or the memory."""
        now, whole = time.monotonic(), self.schedule
        budget = max(whole.started + whole.budget - now, 0) * _SHARES[name]
        try:
            schedule = replace(whole, budget=budget, started=now)
            self.run.measure(make(), schedule, self.run.stage_progress(name, whole))
        except UsageError as error:
            self.run.note(f"Left out {name}: {error}.")
        finally:
            # The screen and the report follow the order of the rows, and lead with the model.
            self.run.result.measurements.sort(key=lambda row: _ROW_ORDER.get(row.benchmark, 2))
