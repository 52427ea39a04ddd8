"""The training benchmark: which cases a run has."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from statistics import fmean

from msgspec.structs import replace

from gradwire.bench.cases import Case, Source
from gradwire.bench.lineup import Entrant, Lineup
from gradwire.bench.memory import check_memory
from gradwire.bench.parts import step_parts
from gradwire.bench.timing import Timed
from gradwire.bench.training import ALONE, STOCK, Setup, examine, sample_training
from gradwire.bench.workload import Workload
from gradwire.errors import UsageError
from gradwire.launch.layout import Layout
from gradwire.launch.local import LocalPool
from gradwire.launch.pool import Launch, Pool
from gradwire.models.replicas import is_synthetic
from gradwire.plan.plan import Plan
from gradwire.report.trace import Event, Track
from gradwire.results.schema import LOCAL, Measurement

_TORCH_BACKENDS = ("gloo", "nccl", "gradwire")
# Weights, gradients, two moments, and about as much again for buckets and activations.
_COPIES = 5


@dataclass(frozen=True)
class _Contender:
    strategy: str
    backend: str
    plan: Plan
    ranks: int
    source: Source
    settings: dict[str, object]


@dataclass
class Train:
    workload: Workload
    launch: Launch
    lineup: Lineup
    # Whether the user chose the backends. If not, DDP runs on torch's usual one.
    named: bool
    strategies: list[str]
    # What to try of all but the strategy and the backend.
    plans: list[Plan]
    counts: list[int]
    devices: int
    inside: str
    batch: int
    tracks: list[Track] | None = None
    # Each case's mean losses in its latest turn, by the id of its measurement.
    losses: dict[int, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._model = self.workload.settings["model"]
        if "single" in self.strategies and not (
            self.launch.launcher == "local" and is_synthetic(self._model)
        ):
            raise UsageError("single needs the local launcher and synthetic data; leave it out")
        self._contenders = [*self._contend()]
        self._bytes = self.workload.bytes_of(self.workload.operations[0])
        self._check_memory(None)

    @property
    def sources(self) -> list[Source]:
        return [*dict.fromkeys([self.lineup.home, *(each.source for each in self._contenders)])]

    @property
    def cases(self) -> int:
        return len(self._contenders)

    def _check_memory(self, layout: Layout | None) -> None:
        models = sum((1 + (c.strategy in STOCK)) * c.ranks for c in self._contenders)
        each = self._bytes * _COPIES * models // self.launch.ranks
        check_memory(self.launch, layout, len(self.sources), self._bytes, each)

    def _plans_for(self, strategy: str, entrant: Entrant) -> Iterator[Plan]:
        usual = "nccl" if self.launch.device == "cuda" else "gloo"
        backend = entrant.backend if self.named or strategy not in STOCK else usual
        if strategy in STOCK and backend not in _TORCH_BACKENDS:
            return
        for plan in self.plans:
            yield Plan(
                strategy="allreduce" if strategy in STOCK else strategy,
                backend=backend,
                algorithm=plan.algorithm if strategy == "allreduce" else "native",
                bucket_bytes=plan.bucket_bytes,
                wire_dtype=None if strategy in STOCK else plan.wire_dtype,
            )

    def _contend(self) -> Iterator[_Contender]:
        home, fresh = self.lineup.home, False
        for ranks, strategy in product(self.counts, self.strategies):
            tried = (
                [(Entrant(LOCAL, home), Plan())]
                if strategy in ALONE
                else [
                    (entrant, plan)
                    for entrant in self.lineup.entrants
                    for plan in dict.fromkeys(self._plans_for(strategy, entrant))
                ]
            )
            if not tried:
                raise UsageError(
                    f"{strategy} needs one of {', '.join(_TORCH_BACKENDS)} in --backend"
                )
            for entrant, plan in tried:
                source = entrant.source
                if strategy == "single":
                    alone = replace(self.launch, ranks=1, threads=None, emulated=(), links=())
                    source = Source(partial(LocalPool, alone))
                elif source is home and self.launch.launcher == "local":
                    # Processes of its own, so that their memory is this case's.
                    source, fresh = dataclasses.replace(home) if fresh else home, True
                backend = LOCAL if strategy in ALONE else plan.backend
                yield _Contender(strategy, backend, plan, ranks, source, entrant.settings)

    def plan(self, layout: Layout) -> list[Case]:
        self.lineup.on(layout)
        self._check_memory(layout)
        in_order = [facts for host in layout.hosts for facts in host]
        tenants = Counter(each.source for each in self._contenders)
        cases = []
        for each in self._contenders:
            single = each.strategy == "single"
            used = in_order[: 1 if single else each.ranks]
            setup = Setup(
                model=self._model,
                batch=self.batch * (each.ranks if single else 1),
                strategy=each.strategy,
                plan=each.plan,
                members=tuple(sorted(facts.rank for facts in used)),
                devices=self.devices,
                inside=self.inside,
            )
            row = self._row(each, len({facts.host for facts in used}))
            setups = [setup, replace(setup, as_views=False)][: 1 + (each.strategy in STOCK)]
            case = Case(row, each.source, [partial(self._sample, row, one) for one in setups])
            case.finish = partial(self._finish, case, setups, tenants[each.source] == 1)
            cases.append(case)
        return cases

    def _row(self, each: _Contender, hosts: int) -> Measurement:
        plan, ours = each.plan, each.strategy not in (*STOCK, *ALONE)
        settings = {
            "model": self._model,
            "strategy": each.strategy,
            "device": self.launch.device,
            "data": "synthetic" if is_synthetic(self._model) else "own",
            "batch_size": self.batch if is_synthetic(self._model) else None,
            "devices_per_worker": self.devices,
            "algorithm": plan.algorithm if ours else "native",
            "all_reduce_alg": self.inside if each.strategy == "simple" else None,
            "bucket_bytes": plan.bucket_bytes,
            "wire_dtype": plan.wire_dtype,
            **self.launch.emulation(),
            **each.settings,
        }
        return Measurement(
            benchmark="train",
            backend=each.backend,
            ranks=each.ranks,
            hosts=hosts,
            bytes=self._bytes,
            settings={key: value for key, value in settings.items() if value is not None},
            status="ok",
        )

    def _sample(
        self, row: Measurement, setup: Setup, pool: Pool, first: int, count: int
    ) -> list[Timed]:
        ranks = pool.call(sample_training, setup, first, count)
        self.losses[id(row)] = [
            *map(fmean, zip(*(t.losses for t in ranks if t.losses), strict=True))
        ]
        return ranks

    def _finish(self, case: Case, setups: list[Setup], has_its_pool: bool, pool: Pool) -> None:
        row, setup = case.measurement, setups[case.chosen]
        seconds = row.seconds.median if row.seconds else 1
        found = [*filter(None, pool.call(examine, setup, max(3, min(int(1 / seconds), 25))))]
        if setup.strategy not in ALONE and len({each.weights for each in found}) > 1:
            case.drop("the replicas' weights differ")
            return
        row.parts = step_parts([each.steps for each in found])
        row.optimizer_bytes = [each.state_bytes for each in found]
        if has_its_pool:
            row.peak_bytes = [each.peak_bytes for each in found if each.peak_bytes]
        if not is_synthetic(self._model):
            self.workload.facts["batch_size"] = found[0].batch
        if self.tracks is not None:
            lanes = [
                [
                    Event(s.name, s.start, s.end, background=s.kind == "background")
                    for s in each.steps[-1]
                ]
                for each in found
            ]
            self.tracks.append(Track(row, lanes))
