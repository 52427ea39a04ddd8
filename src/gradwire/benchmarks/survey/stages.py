"""The survey: the doctor and then each benchmark, into one result."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from gradwire.benchmarks.allreduce.cases import AllReduce
from gradwire.benchmarks.doctor.links import examine
from gradwire.benchmarks.matmul.cases import Matmul, Shape
from gradwire.benchmarks.train.cases import Train
from gradwire.benchmarks.train.configs import auto_backend, configs, stock_backend
from gradwire.benchmarks.train.worker import refused_strategies
from gradwire.benchmarks.transfer.cases import Transfer
from gradwire.comm.algorithms.spec import parse_spec
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendSelection
from gradwire.harness.cases import PoolFactory, Schedule
from gradwire.harness.coordinator import Coordinator
from gradwire.harness.workload import Workload
from gradwire.launch.pool import LaunchConfig, Pool
from gradwire.models.replicas import check_trainable
from gradwire.results.schema import Result
from gradwire.training.plan import Plan

# The others take seconds to start, and seldom win.
BACKENDS = ("gradwire", "gloo", "nccl", "mpi")
_STRATEGIES = ["ps", "allreduce", "ddp", "none"]
_COUNTS = [2**8, 2**13, 2**18, 2**22]
_SHAPES = [Shape(batch, 1024, 1024) for batch in (1, 16, 256)]
# Of the time that is left when each begins.
_SHARES = {"transfer": 0.1, "matmul": 0.1, "all-reduce": 0.2, "training": 0.85}
_LEADING = {"train": 0, "allreduce": 1}

Bench = Transfer | Matmul | AllReduce | Train


@dataclass
class Survey:
    workload: Workload
    launch: LaunchConfig
    selection: BackendSelection
    batch: int
    result: Result
    schedule: Schedule
    save: Callable[[Result], None]
    progress: Callable[[str, float], None]

    def run(self) -> None:
        with ExitStack() as stack:
            self._tell("doctor", "starting ranks")
            pool = stack.enter_context(self.selection.home.start())
            if not examine(
                pool,
                self.launch,
                self.result,
                self.save,
                lambda doing, _: self._tell("doctor", doing),
            ):
                return
            strategies = self._strategies(pool)
            if self.schedule.launches == 1:
                self.selection = self.selection.at(PoolFactory.holding(pool))
            else:
                stack.close()
            launch, selection = self.launch, self.selection
            specs = [parse_spec("native", launch.ranks)]
            self._stage("transfer", lambda: Transfer(launch, selection, "int32", _COUNTS))
            self._stage("matmul", lambda: Matmul(launch, selection, _SHAPES))
            self._stage(
                "all-reduce",
                lambda: AllReduce([self.workload], launch, selection, specs, [None]),
            )
            if strategies:
                self._stage("training", lambda: self._training(strategies))
        self.result.complete = True

    def _leave_out(self, what: str, why: object) -> None:
        self.result.workload["notes"].append(f"Left out {what}: {why}.")

    def _strategies(self, pool: Pool) -> list[str]:
        model = self.workload.settings.model
        try:
            check_trainable(model, self.workload.trainable)
        except UsageError as error:
            self._leave_out("training", error)
            return []
        refused = pool.call(refused_strategies, model, _STRATEGIES)[0]
        for name, reason in refused.items():
            self._leave_out(name, reason)
        return [name for name in _STRATEGIES if name not in refused]

    def _training(self, strategies: list[str]) -> Train:
        launch, selection = self.launch, self.selection
        auto = [each for each in selection.choices if each.backend == auto_backend(launch)]
        selection = replace(selection, choices=auto or selection.choices[:1])
        tried = configs(selection, strategies, [Plan()], [launch.ranks], stock_backend(launch))
        return Train(self.workload, launch, selection.home, tried, self.batch, selection.named)

    def _tell(self, stage: str, doing: str) -> None:
        self.progress(f"{stage}, {doing}", self.schedule.share_spent())

    def _stage(self, name: str, make: Callable[[], Bench]) -> None:
        """One that does not fit the ranks or the memory is left out, and the others still run."""
        now, whole = time.monotonic(), self.schedule
        budget = max(whole.started + whole.budget - now, 0) * _SHARES[name]
        try:
            bench = make()
            Coordinator(
                self.result,
                bench.sources if isinstance(bench, Train) else bench.selection.sources,
                bench.plan,
                replace(whole, budget=budget, started=now),
                self.save,
                lambda doing, _: self._tell(name, doing),
                final=False,
            ).run()
        except UsageError as error:
            self._leave_out(name, error)
        finally:
            # The screen and the report follow the order of the rows, and lead with the model.
            self.result.measurements.sort(key=lambda row: _LEADING.get(row.benchmark, 2))
