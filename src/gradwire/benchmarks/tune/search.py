"""The search of `tune`: heats on one set of ranks, and then a confirmation on fresh ones.

The machine drifts, so times are compared only within a heat. The leaders run in every heat that
could unseat them.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gradwire.benchmarks.train.cases import Train, usable_strategies
from gradwire.benchmarks.train.configs import TrainConfig
from gradwire.benchmarks.tune.candidates import Candidate, Space
from gradwire.benchmarks.tune.choice import WORTHWHILE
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

# Of the budget: the search, and any one heat of it.
_SEARCH, _HEAT = 0.5, 0.1
_LARGEST_HEAT = 6
_HEAT_ROUNDS, _CONFIRMING_ROUNDS = 4, 8
# The rounds of the confirmation are divided among its launches, down to this many for each.
_FEWEST_ROUNDS = 3
# Two launches say so little about the noise between launches that they confirm less than one.
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 3, 5


def affordable_launches(seconds_left: float, seconds_each: float) -> int:
    """Return on how many launches to confirm, if each takes at least `seconds_each`."""
    launches = min(int(seconds_left / seconds_each), _MOST_LAUNCHES)
    return launches if launches >= _FEWEST_LAUNCHES else 1


@dataclass
class Tuning:
    run: Run
    space: Space
    selection: BackendSelection
    batch: int
    # Its budget is for the whole run.
    schedule: Schedule
    # Of the confirmation. None stands for as many as the budget allows.
    launches: int | None = None
    # By whether they are DDP's: all that have led, in order.
    _leaders: dict[bool, list[Candidate]] = field(default_factory=dict)
    _heats: int = 0
    _room: int = _LARGEST_HEAT
    # What a candidate of the last heat cost at the least.
    _seconds_each: float = 0
    _untried: int = 0

    def measure(self) -> None:
        with self.selection.home.start() as pool:
            start_seconds = time.monotonic() - self.schedule.started
            self._search(pool)
        if self._untried:
            self.run.note(
                f"The budget left {counted(self._untried, 'candidate')} untried; raise it."
            )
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
            bench = self._bench(finalists, self.selection, CONFIRMATION, apart=True)
        except UsageError:  # there is room for their models, but not for a process for each
            bench = self._bench(finalists, self.selection, CONFIRMATION)
        if not self._starts_ranks:
            self.run.note(
                f"Under {self.run.launch.launcher} the confirmation has new models on the same ranks."
            )
        self.run.measure(bench, schedule, self.run.stage_progress(CONFIRMATION, self.schedule))
        self.run.result.complete = True

    @property
    def _starts_ranks(self) -> bool:
        return self.run.launch.launcher in ("local", "ray")

    def _finalists(self) -> list[Candidate]:
        """From the least changed to the most. The first leaders are those, and the last fastest."""
        stock, ours = self._leaders[True], self._leaders[False]
        # Models that share a process share its heap, which may cost a strategy that shards the
        # optimizer some of its lead. So those are confirmed even if they did not lead.
        sharding = [name for name in self.space.strategies if STRATEGIES[name].shards != "nothing"]
        sharded = filter(
            self.space.permits, (Candidate.of(name, self.space.auto) for name in sharding)
        )
        found = [*dict.fromkeys([*stock[:2], stock[-1], ours[0], *sharded, *ours[1:2], ours[-1]])]
        fewest = [*dict.fromkeys([stock[0], stock[-1], ours[0], ours[-1]])]
        return found if len(found) <= self._room else fewest

    def _search(self, pool: Pool) -> None:
        topology = Topology.of(pool)
        self.selection = self.selection.on(topology)
        held = self.selection.at(PoolFactory.holding(pool))
        backends = [*dict.fromkeys(choice.backend for choice in held.choices)]
        auto = self.space.stock if topology.ranks[0].engine_problem else self.space.auto
        model = self.space.workload.settings.model
        usable = usable_strategies(self.run, pool, model, self.space.strategies)
        self.space = space = replace(self.space, backends=backends, auto=auto, strategies=usable)
        self._leaders = {each.is_stock: [each] for each in space.defaults}
        self._room = self._fitting(space.defaults[1], held, topology)

        def leader(stock: bool) -> Candidate:
            return self._leaders[stock][-1]

        broad = [*space.broadly()]
        self._challenge("strategies", broad[:5], held)
        self._challenge("wire types", space.with_wires(leader(False)), held)
        self._challenge("buckets", space.with_buckets(leader(False)), held)
        self._challenge("DDP's buckets", space.with_buckets(leader(True)), held)
        others = [*broad[5:], *space.with_algorithms(leader(False), len(topology.hosts))]
        before = leader(False)
        wire = before.plan.wire_dtype
        self._challenge(
            "others", [e if e.is_stock else e.but(wire_dtype=wire) for e in others], held
        )
        if leader(False) != before:
            self._challenge("buckets", space.with_buckets(leader(False)), held)

    def _fitting(self, any_one: Candidate, selection: BackendSelection, topology: Topology) -> int:
        """How many models the memory holds at once. DDP is confirmed in two forms each."""
        for room in range(_LARGEST_HEAT, 4, -1):
            try:
                self._bench([any_one] * (room + 3), selection, "").check_memory(topology)
            except UsageError:
                continue
            return room
        self._bench([any_one] * 4, selection, "").check_memory(topology)
        return 4

    def _bench(
        self,
        candidates: list[Candidate],
        selection: BackendSelection,
        stage: str,
        apart: bool = False,
    ) -> Train:
        choices = {choice.backend: choice for choice in reversed(selection.choices)}
        configs = []
        for strategy, plan in candidates:
            choice = choices.get(plan.backend)
            source, library = (choice.source, choice.library) if choice else (selection.home, "")
            configs.append(
                TrainConfig(
                    STRATEGIES[strategy], plan, self.run.launch.ranks, source, library, stage
                )
            )
        last = stage == CONFIRMATION
        return Train(
            launch=self.run.launch,
            selection=selection,
            workload=self.space.workload,
            configs=configs,
            batch=self.batch,
            views=(True, False) if last and self._room > 4 else (False,),
            stage=self._heats + last,
            apart=apart,
            examined=last,
        )

    def _challenge(
        self, topic: str, challengers: Iterable[Candidate], selection: BackendSelection
    ) -> None:
        waiting = [each for each in challengers if each not in self._leaders[each.is_stock]]
        budget = self.schedule.budget
        while waiting:
            holders = [self._leaders[side][-1] for side in {each.is_stock for each in waiting}]
            left = self.schedule.started + _SEARCH * budget - time.monotonic()
            affordable = int(left / self._seconds_each) if self._heats else self._room
            count = min(self._room, affordable) - len(holders)
            if count < 1:
                self._untried += len(waiting)
                return
            heat, waiting = [*holders, *waiting[:count]], waiting[count:]
            self._heats += 1
            stage, start = f"{self._heats} {topic}", time.monotonic()
            schedule = Schedule(min(_HEAT * budget, left), start, _HEAT_ROUNDS)
            progress = self.run.stage_progress(f"trial {self._heats}: {topic}", self.schedule)
            self.run.measure(self._bench(heat, selection, stage), schedule, progress)
            rows = self.run.result.measurements[-len(heat) :]
            rounds = max((len(launch) for row in rows for launch in row.samples), default=1)
            # The warm-up costs about as much as three rounds.
            least = (time.monotonic() - start) * (_HEAT_ROUNDS + 3) / (rounds + 3)
            self._seconds_each = least / len(heat)
            self._promote(dict(zip(heat, rows, strict=True)), holders)

    def _promote(self, rows: dict[Candidate, Measurement], holders: list[Candidate]) -> None:
        """A lead that was luck is found out in the confirmation, so any lead counts here."""
        for holder in holders:
            permits, held = self.space.permits, rows[holder]
            gains = {
                each: compare(held, row).ratio
                for each, row in rows.items()
                if each.is_stock == holder.is_stock
                and permits(each)
                and row.seconds
                and held.seconds
            }
            best = max(gains, key=gains.__getitem__, default=None)
            # A default that the user's lists leave out is only there to be confirmed against.
            if best and (gains[best] >= WORTHWHILE or not permits(holder)):
                self._leaders[holder.is_stock].append(best)
