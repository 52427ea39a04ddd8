"""Lists the cases of the training benchmark."""

import dataclasses
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

from msgspec.structs import replace

from gradwire.benchmarks.train.configs import TrainConfig
from gradwire.benchmarks.train.worker import (
    Setup,
    analyse_steps,
    refused_strategies,
    sample_training,
)
from gradwire.errors import UsageError
from gradwire.harness.benchmark import Benchmark
from gradwire.harness.cases import Case, PoolFactory
from gradwire.harness.memory import check_memory
from gradwire.harness.run import Run
from gradwire.harness.timing import RankSamples
from gradwire.harness.workload import Workload
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.pool import Pool
from gradwire.launch.topology import Topology
from gradwire.models.replicas import is_synthetic
from gradwire.results.schema import LOCAL, Measurement
from gradwire.results.settings import Settings
from gradwire.results.throughput import mean_batch
from gradwire.tracing.breakdown import exchange_time, step_parts
from gradwire.tracing.chrome_trace import TracedCase
from gradwire.training.plan import OUTER_FIELDS
from gradwire.training.strategies.registry import STRATEGIES

# Weights, gradients, two moments, and about as much again for buckets and activations.
_COPIES = 5


@dataclass
class Train(Benchmark):
    """Times a training step of one model with each of the `configs`."""

    name = "train"
    workload: Workload
    configs: list[TrainConfig]
    batch: int
    seq_len: int | None = None
    dtype: str | None = None
    accumulate: int = 1
    devices: int = 1
    all_reduce_alg: str = "simple"
    # Whether each case gets processes of its own, so that their memory is that case's.
    isolated: bool = False
    # The values of DDP's gradient_as_bucket_view to try.
    views: tuple[bool, ...] = (True, False)
    # The trial of a tuning run that this is. Ranks free the models of an earlier one.
    stage: int = 0
    # Whether to break the steps down and check the replicas, once the timing is over.
    analysed: bool = True
    traced_cases: list[TracedCase] | None = None
    # The ranks' mean losses in the latest turn of any case.
    losses: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._model = self.workload.settings.model
        self._bytes = self.workload.bytes_of(self.workload.operations[0])
        self.configs = [self._with_pool(each, i == 0) for i, each in enumerate(self.configs)]
        self.check_memory(None)

    def _with_pool(self, each: TrainConfig, first: bool) -> TrainConfig:
        """Returns the config with a pool of its own, if it needs one."""
        local, factory = self.launch.launcher == "local", each.factory
        if each.strategy.one_process:
            if not (local and is_synthetic(self._model)):
                raise UsageError("single needs the local launcher and synthetic data; leave it out")
            alone = replace(self.launch, ranks=1, threads=None, emulated=(), links=())
            factory = PoolFactory(partial(LocalPool, alone))
        elif self.isolated and local and factory is self.selection.main_pool and not first:
            factory = dataclasses.replace(factory)
        return dataclasses.replace(each, factory=factory)

    @property
    def factories(self) -> list[PoolFactory]:
        return [
            *dict.fromkeys([self.selection.main_pool, *(each.factory for each in self.configs)])
        ]

    def _variants(self, each: TrainConfig) -> tuple[bool, ...]:
        """Returns the values of gradient_as_bucket_view to try, which only DDP has a use for."""
        is_ddp = each.strategy.kind == "torch" and each.strategy.traffic != "fsdp"
        return self.views[: None if is_ddp else 1]

    def _steps_per_sample(self, each: TrainConfig) -> int:
        """Returns a whole period for a strategy that has one, and otherwise one step.

        Single steps would leave out the long ones, or let a fragment travel between two samples.
        Steps in a row are faster than single ones, so the baseline takes a period too.
        """
        if each.strategy.is_unsynchronised_baseline:
            periodic = [other for other in self.configs if other.strategy.has_outer_optimizer]
            return max((other.plan.sync_every for other in periodic), default=1)
        return each.plan.sync_every if each.strategy.has_outer_optimizer else 1

    def check_memory(self, topology: Topology | None) -> None:
        models = sum(len(self._variants(each)) * each.ranks for each in self.configs)
        each = self._bytes * _COPIES * models // self.launch.ranks
        check_memory(self.launch, topology, len(self.factories), self._bytes, each)

    def cases(self, topology: Topology) -> list[Case]:
        problem = topology.ranks[0].engine_problem
        # Had the user named the gradwire backend, the run would have been refused by now.
        for index, each in enumerate(self.configs):
            if problem and each.plan.backend == "gradwire":
                warnings.warn(f"gradwire falls back to Gloo: {problem}", stacklevel=1)
                on_gloo = dataclasses.replace(each.plan, backend="gloo")
                self.configs[index] = dataclasses.replace(each, plan=on_gloo)
        in_order = [facts for host in topology.hosts for facts in host]
        cases_per_pool = Counter(each.factory for each in self.configs)
        cases = []
        for each in self.configs:
            single = each.strategy.one_process
            used = in_order[: 1 if single else each.ranks]
            setup = Setup(
                model=self._model,
                batch=self.batch * (each.ranks if single else 1),
                seq_len=self.seq_len,
                dtype=self.dtype,
                accumulate=self.accumulate,
                strategy=each.strategy.name,
                plan=each.plan,
                members=tuple(sorted(facts.rank for facts in used)),
                devices=self.devices,
                all_reduce_alg=self.all_reduce_alg,
                stage=self.stage,
                steps_per_sample=self._steps_per_sample(each),
            )
            row = self._row(each, len({facts.host for facts in used}))
            setups = [replace(setup, as_views=views) for views in self._variants(each)]
            case = Case(row, each.factory, [partial(self._sample, one) for one in setups])
            case.shares_batches = not is_synthetic(self._model)
            alone = self.isolated and cases_per_pool[each.factory] == 1
            if self.analysed:
                case.finish = partial(self._finish, case, setups, alone)
            cases.append(case)
        self._rows = [case.measurement for case in cases]
        return cases

    def _row(self, each: TrainConfig, hosts: int) -> Measurement:
        plan, strategy, synthetic = each.plan, each.strategy, is_synthetic(self._model)
        settings = Settings(
            model=self._model,
            strategy=strategy.name,
            data="synthetic" if synthetic else "own",
            batch_size=self.batch if synthetic else 0,
            seq_len=self.seq_len or 0,
            dtype=self.dtype or "",
            accumulate=self.accumulate if self.accumulate > 1 else 0,
            devices_per_worker=self.devices,
            algorithm=plan.algorithm,
            all_reduce_alg=self.all_reduce_alg if "all_reduce_alg" in strategy.options else "",
            bucket_bytes=plan.bucket_bytes,
            wire_dtype=plan.wire_dtype,
            library=each.library,
            stage=each.stage,
            **{name: getattr(plan, name) for name in OUTER_FIELDS if strategy.has_outer_optimizer},
        )
        backend = plan.backend if strategy.synchronises else LOCAL
        steps = self._steps_per_sample(each)
        return self.new_row(backend, settings, each.ranks, hosts, self._bytes, steps)

    def _sample(self, setup: Setup, pool: Pool, first: int, count: int) -> list[RankSamples]:
        """Times `count` steps, and keeps their losses."""
        ranks = pool.call(sample_training, setup, first, count)
        self.losses = [*map(fmean, zip(*(t.losses for t in ranks if t.losses), strict=True))]
        return ranks

    def _finish(self, case: Case, setups: list[Setup], has_own_pool: bool, pool: Pool) -> None:
        """Adds a step's breakdown and memory to the row, after checking the replicas' weights."""
        row, setup = case.measurement, setups[case.chosen]
        # The same number for every case, so that these steps too are on the same batches.
        seconds = max((each.seconds.median for each in self._rows if each.seconds), default=1)
        found = [*filter(None, pool.call(analyse_steps, setup, max(3, min(int(1 / seconds), 25))))]
        if STRATEGIES[setup.strategy].synchronises and len({each.weights for each in found}) > 1:
            case.drop("the replicas' weights differ")
            return
        # FSDP's collectives are not recorded, and would pass for compute.
        traces = [] if STRATEGIES[setup.strategy].traffic == "fsdp" else found
        row.parts = [
            {part: seconds / row.calls_per_sample for part, seconds in parts.items()}
            for parts in step_parts([each.steps for each in traces])
        ]
        if whole := exchange_time([each.exchanges for each in found]):
            row.exchange_seconds = whole / row.calls_per_sample
        row.optimizer_bytes = [each.state_bytes for each in found]
        if has_own_pool:
            row.peak_bytes = [each.peak_bytes for each in found if each.peak_bytes]
        if batch := mean_batch(row):
            self.workload.facts["batch_size"] = round(batch / self.accumulate)
        if self.traced_cases is not None:
            self.traced_cases.append(TracedCase(row, [each.steps[-1] for each in found]))


def usable_strategies(run: Run, pool: Pool, model: str, strategies: list[str]) -> list[str]:
    """Returns the strategies that accept the model and its optimizer, and notes the others."""
    refused = pool.call(refused_strategies, model, strategies)[0]
    for name, reason in refused.items():
        run.note(f"Left out {name}: {reason}.")
    return [name for name in strategies if name not in refused]
