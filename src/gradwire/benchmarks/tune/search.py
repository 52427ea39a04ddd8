"""Searches for the fastest plan: trials on one set of ranks, then a confirmation on fresh ones.

The machine's speed drifts, so times are compared only within a trial. The leading candidates run
again in every trial that could replace them.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gradwire.benchmarks.train.cases import Train, usable_strategies
from gradwire.benchmarks.train.configs import TrainConfig
from gradwire.benchmarks.tune.candidates import Candidate, SearchSpace
from gradwire.benchmarks.tune.recommendation import WORTHWHILE
from gradwire.errors import UsageError
from gradwire.harness.backends import BackendSelection
from gradwire.harness.cases import PoolFactory, Schedule
from gradwire.harness.run import Run
from gradwire.launch.pool import Pool
from gradwire.launch.topology import Topology
from gradwire.results.comparison import compare
from gradwire.results.schema import Measurement
from gradwire.results.sections import CONFIRMATION
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.units import counted

# The shares of the budget for the whole search, and for any one trial.
_SEARCH, _TRIAL = 0.5, 0.1
_LARGEST_TRIAL = 6
_TRIAL_ROUNDS, _CONFIRMING_ROUNDS = 4, 8
# The rounds of the confirmation are divided among its launches, down to this many for each.
_FEWEST_ROUNDS = 3
# Two launches say so little about the noise between launches that they confirm less than one.
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 3, 5


def affordable_launches(seconds_left: float, seconds_each: float) -> int:
    """Returns on how many launches to confirm, if each takes at least `seconds_each`."""
    launches = min(int(seconds_left / seconds_each), _MOST_LAUNCHES)
    return launches if launches >= _FEWEST_LAUNCHES else 1


@dataclass
class Tuning:
    """Runs the trials and the confirmation of one tuning run."""

    run: Run
    space: SearchSpace
    selection: BackendSelection
    batch: int
    # Its budget is for the whole run.
    schedule: Schedule
    # The launches of the confirmation. None stands for as many as the budget allows.
    launches: int | None = None
    # Every candidate that has led, in order, for DDP (True) and for plans (False).
    _leaders: dict[bool, list[Candidate]] = field(default_factory=dict)
    _trials: int = 0
    _most_models: int = _LARGEST_TRIAL
    # What a candidate of the last trial cost at the least.
    _seconds_each: float = 0
    _untried: int = 0

    def measure(self) -> None:
        """Searches, and then times the finalists in as many launches as the budget allows."""
        with self.selection.main_pool.start() as pool:
            start_seconds = time.monotonic() - self.schedule.started
            self._search(pool)
        if self._untried:
            untried = counted(self._untried, "candidate")
            self.run.note(f"The budget left {untried} untried; raise it.")
        finalists = self._finalists()
        launches = self.launches or 1
        if self.launches is None and self._starts_ranks:
            left = self.schedule.started + self.schedule.budget - time.monotonic()
            launches = affordable_launches(
                left, start_seconds + len(finalists) * self._seconds_each
            )
        rounds = max(_FEWEST_ROUNDS, math.ceil(_CONFIRMING_ROUNDS / launches))
        schedule = replace(self.schedule, launches=launches, fewest_rounds=rounds)
        try:
            bench = self._bench(finalists, self.selection, CONFIRMATION, isolated=True)
        except UsageError:  # there is room for their models, but not for a process for each
            bench = self._bench(finalists, self.selection, CONFIRMATION)
        if not self._starts_ranks:
            launcher = self.run.launch.launcher
            self.run.note(f"Under {launcher} the confirmation has new models on the same ranks.")
        self.run.measure(bench, schedule, self.run.stage_progress(CONFIRMATION, self.schedule))
        self.run.result.complete = True

    @property
    def _starts_ranks(self) -> bool:
        """Returns whether Gradwire starts the ranks, and so can start fresh ones."""
        return self.run.launch.launcher in ("local", "ray")

    def _finalists(self) -> list[Candidate]:
        """Returns the candidates to confirm, from the least changed to the most."""
        ddp, ours = self._leaders[True], self._leaders[False]
        # Models that share a process share its heap, which may cost a strategy that shards the
        # optimizer some of its lead. So those are confirmed even if they did not lead.
        sharding = [name for name in self.space.strategies if STRATEGIES[name].shards != "nothing"]
        sharded = filter(
            self.space.permits, (Candidate.of(name, self.space.auto_backend) for name in sharding)
        )
        found = [*dict.fromkeys([*ddp[:2], ddp[-1], ours[0], *sharded, *ours[1:2], ours[-1]])]
        fewest = [*dict.fromkeys([ddp[0], ddp[-1], ours[0], ours[-1]])]
        return found if len(found) <= self._most_models else fewest

    def _search(self, pool: Pool) -> None:
        """Tries the strategies first, and then the settings of whichever leads."""
        topology = Topology.of(pool)
        self.selection = self.selection.usable_on(topology)
        held = self.selection.with_main_pool(PoolFactory.holding(pool))
        backends = [*dict.fromkeys(choice.backend for choice in held.choices)]
        auto = (
            self.space.torch_backend
            if topology.ranks[0].engine_problem
            else self.space.auto_backend
        )
        model = self.space.workload.settings.model
        usable = usable_strategies(self.run, pool, model, self.space.strategies)
        self.space = space = replace(
            self.space, backends=backends, auto_backend=auto, strategies=usable
        )
        self._leaders = {each.is_ddp: [each] for each in space.defaults}
        self._most_models = self._models_that_fit(space.defaults[1], held, topology)

        def leader(is_ddp: bool) -> Candidate:
            return self._leaders[is_ddp][-1]

        broad = [*space.strategies_and_backends()]
        self._run_trials("strategies", broad[:5], held)
        self._run_trials("wire types", space.with_wires(leader(False)), held)
        self._run_trials("DDP's hooks", space.with_wires(leader(True)), held)
        self._run_trials("buckets", space.with_buckets(leader(False)), held)
        self._run_trials("DDP's buckets", space.with_buckets(leader(True)), held)
        others = [*broad[5:], *space.with_algorithms(leader(False), len(topology.hosts))]
        before = leader(False)
        wire = before.plan.wire_dtype
        others = [each if each.is_ddp else each.with_wire(wire) for each in others]
        self._run_trials("others", dict.fromkeys(others), held)
        if leader(False) != before:
            self._run_trials("buckets", space.with_buckets(leader(False)), held)

    def _models_that_fit(
        self, any_one: Candidate, selection: BackendSelection, topology: Topology
    ) -> int:
        """Returns how many models fit in memory at once. Each DDP is confirmed in two forms."""
        for models in range(_LARGEST_TRIAL, 4, -1):
            try:
                self._bench([any_one] * (models + 3), selection, "").check_memory(topology)
            except UsageError:
                continue
            return models
        self._bench([any_one] * 4, selection, "").check_memory(topology)
        return 4

    def _bench(
        self,
        candidates: list[Candidate],
        selection: BackendSelection,
        stage: str,
        isolated: bool = False,
    ) -> Train:
        """Returns the training benchmark for one trial, or for the confirmation."""
        choices = {choice.backend: choice for choice in reversed(selection.choices)}
        configs = []
        for strategy, plan in candidates:
            choice = choices.get(plan.backend)
            factory, library = (
                (choice.factory, choice.library) if choice else (selection.main_pool, "")
            )
            configs.append(
                TrainConfig(
                    STRATEGIES[strategy], plan, self.run.launch.ranks, factory, library, stage
                )
            )
        last = stage == CONFIRMATION
        return Train(
            launch=self.run.launch,
            selection=selection,
            workload=self.space.workload,
            configs=configs,
            batch=self.batch,
            views=(True, False) if last and self._most_models > 4 else (False,),
            stage=self._trials + last,
            isolated=isolated,
            analysed=last,
        )

    def _run_trials(
        self, topic: str, challengers: Iterable[Candidate], selection: BackendSelection
    ) -> None:
        """Times the challengers beside the leaders, a few at a time, while the budget lasts."""
        waiting = [each for each in challengers if each not in self._leaders[each.is_ddp]]
        budget = self.schedule.budget
        while waiting:
            leaders = [self._leaders[side][-1] for side in {each.is_ddp for each in waiting}]
            left = self.schedule.started + _SEARCH * budget - time.monotonic()
            affordable = int(left / self._seconds_each) if self._trials else self._most_models
            count = min(self._most_models, affordable) - len(leaders)
            if count < 1:
                self._untried += len(waiting)
                return
            trial, waiting = [*leaders, *waiting[:count]], waiting[count:]
            self._trials += 1
            stage, start = f"{self._trials} {topic}", time.monotonic()
            schedule = Schedule(min(_TRIAL * budget, left), start, _TRIAL_ROUNDS)
            progress = self.run.stage_progress(f"trial {self._trials}: {topic}", self.schedule)
            self.run.measure(self._bench(trial, selection, stage), schedule, progress)
            rows = self.run.result.measurements[-len(trial) :]
            rounds = max((len(launch) for row in rows for launch in row.samples), default=1)
            # The warm-up costs about as much as three rounds.
            least = (time.monotonic() - start) * (_TRIAL_ROUNDS + 3) / (rounds + 3)
            self._seconds_each = least / len(trial)
            self._promote(dict(zip(trial, rows, strict=True)), leaders)

    def _promote(self, rows: dict[Candidate, Measurement], leaders: list[Candidate]) -> None:
        """Makes the fastest of a trial the leader. If it was lucky, the confirmation shows that."""
        for leader in leaders:
            permits, held = self.space.permits, rows[leader]
            gains = {
                each: compare(held, row).ratio
                for each, row in rows.items()
                if each.is_ddp == leader.is_ddp and permits(each) and row.seconds and held.seconds
            }
            best = max(gains, key=gains.__getitem__, default=None)
            # A default that the user's lists leave out is only there to be confirmed against.
            if best and (gains[best] >= WORTHWHILE or not permits(leader)):
                self._leaders[leader.is_ddp].append(best)
