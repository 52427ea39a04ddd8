"""Schedules the rounds of any benchmark over its pools, and fills in the result."""

import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.errors import GradwireError
from gradwire.harness.cases import Case, PoolFactory, Schedule
from gradwire.harness.profiling import save_profiles, start_profile
from gradwire.harness.timing import RankSamples
from gradwire.launch.pool import Pool
from gradwire.launch.topology import Topology
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement, Result
from gradwire.results.settings import settings_of
from gradwire.results.statistics import is_tight, summarise

# A case's turn in a round lasts about this long, or one sample if that is longer.
_TURN_SECONDS = 0.04
_MOST_SAMPLES_PER_TURN = 20
_ENOUGH_ROUNDS = 10
_MOST_ROUNDS = 200
_TIGHT = 0.02


def _per_operation(case: Case, ranks: list[RankSamples]) -> list[list[float]]:
    calls = case.measurement.calls_per_sample
    by_sample = zip(*(timed.seconds for timed in ranks), strict=True)
    return [[seconds / calls for seconds in sample] for sample in by_sample]


@dataclass
class Coordinator:
    result: Result
    # The first is the one whose ranks the result describes.
    sources: list[PoolFactory]
    # Cases depend on where the ranks turn out to be.
    plan: Callable[[Topology], list[Case]]
    schedule: Schedule
    # Called after every round. The last save is the caller's, however the run ends.
    save: Callable[[Result], None]
    # Told what is going on, and how much of the run is done.
    progress: Callable[[str, float], None]
    # Told of each case's new samples, and how many they are.
    sampled: Callable[[Measurement, int], None] = lambda *_: None
    # Where to write flame graphs, which are of the last launch.
    profiles: Path | None = None
    # Whether the result is complete after this run. Earlier runs add their rows to the same one.
    final: bool = True
    _cases: list[Case] = field(default_factory=list)
    _pools: dict[PoolFactory, Pool] = field(default_factory=dict)
    _launch: int = 0
    _next_sample: int = 0
    # Of cases that share batches: where each one's next turn starts, and the furthest any has got.
    _first_batch: int = 0
    _batches_taken: int = 0

    def run(self) -> None:
        """Fills in `result`. After an exception it holds the rounds that were completed."""
        try:
            for launch in range(self.schedule.launches):
                self._launch, self._first_batch, self._batches_taken = launch, 0, 0
                with ExitStack() as stack:
                    self._start(stack)
                    self._warm_up()
                    last = launch == self.schedule.launches - 1
                    with self._profiling(self.profiles, last):
                        self._measure()
                    for case in self._live() if last else ():
                        case.finish(self._pools[case.source])
            self.result.complete = self.final
        finally:
            for case in self._live():
                if case.measurement.seconds is None:
                    case.drop("the run ended before its turn", skipped=True)

    def _live(self) -> list[Case]:
        return [case for case in self._cases if case.live]

    @contextmanager
    def _profiling(self, folder: Path | None, keep: bool) -> Iterator[None]:
        """Every launch is watched, so that all are slowed alike."""
        names: dict[PoolFactory, str] = {}
        for case in self._live() if folder else ():
            row = case.measurement
            name = "-".join(re.findall(r"[\w.#]+", name_of(row)))
            name += f"-on-{row.ranks}" * bool(settings_of(row).strategy)
            names[case.source] = "main" if case.source is self.sources[0] else name
        for source in names:
            self._pools[source].call(start_profile)
        yield
        if folder and keep:
            for source, name in names.items():
                save_profiles(self._pools[source], folder, name)

    def _report(self, doing: str, done: float) -> None:
        self.progress(doing, (self._launch + min(done, 1)) / self.schedule.launches)

    def _start(self, stack: ExitStack) -> None:
        self._report("starting ranks", 0)
        self._pools = {}
        refusals: dict[PoolFactory, str] = {}

        @contextmanager
        def starting(source: PoolFactory) -> Iterator[None]:
            try:
                yield
            except GradwireError as error:
                if not source.optional or self._launch:
                    raise
                refusals[source] = str(error).splitlines()[0]

        for source in (
            dict.fromkeys(c.source for c in self._live()) if self._launch else self.sources
        ):
            with starting(source):
                self._pools[source] = stack.enter_context(source.start())
        for source, pool in self._pools.items():
            with starting(source):
                source.check(pool)
        if self._launch:
            return
        topology = Topology.of(self._pools[self.sources[0]])
        self._cases = self.plan(topology)
        known = self.result.environment  # to which the doctor may have added
        self.result.environment = known | topology.for_result() | known
        self.result.environment["profiled"] = bool(self.profiles)
        self.result.measurements += [case.measurement for case in self._cases]
        for case in self._cases:
            if self.profiles:
                case.measurement.settings["profiled"] = True
            if case.source in refusals:
                case.drop(refusals[case.source], skipped=True)

    def _sample(self, case: Case, variant: int, count: int) -> list[list[float]]:
        """Take samples, and return the seconds per operation by sample and rank."""
        return _per_operation(case, self._time(case, variant, count))

    def _time(self, case: Case, variant: int, count: int) -> list[RankSamples]:
        """Take samples, and return each rank's. A wrong result fails the case."""
        first = self._first_batch if case.shares_batches else self._next_sample
        self._next_sample += count
        try:
            ranks = case.variants[variant](self._pools[case.source], first, count)
        except GradwireError as error:
            case.drop(str(error).splitlines()[0])
            raise
        for rank, timed in enumerate(ranks):
            if timed.fault and case.live:
                case.drop(f"wrong result on rank {rank}: {timed.fault}")
        calls = case.measurement.calls_per_sample
        if variant == case.chosen:
            case.measurement.path = next((timed.path for timed in ranks if timed.path), None)
            case.measurement.ddp_options = ranks[0].ddp_options
        if settings_of(case.measurement).emulated:
            crossed = sum(timed.link_bytes for timed in ranks) // (count * calls)
            case.measurement.link_bytes = crossed
            if crossed < case.must_cross and case.live:
                case.drop(
                    f"it went round the emulated links, which carried {crossed:,} bytes of the "
                    f"{case.must_cross:,} that must cross"
                )
        self._batches_taken = max(self._batches_taken, *(timed.batches_taken for timed in ranks))
        return ranks

    def _warm_up(self) -> None:
        cases = self._live()
        for index, case in enumerate(cases):
            self._report("warming up", 0.1 * index / len(cases))
            # Later launches keep the first one's choice, so that they measure the same thing.
            variants = [case.chosen] if self._launch else range(len(case.variants))
            firsts = {variant: max(self._sample(case, variant, 1)[0]) for variant in variants}
            if not self._launch:
                self._calibrate(case)
                # In a batch, the first call's excess is spread over all of them.
                if case.measurement.calls_per_sample == 1:
                    case.measurement.first_call_seconds = firsts[case.chosen]
            if self.schedule.warm_ups:
                self._sample(case, case.chosen, self.schedule.warm_ups)
        sharing = [case for case in cases if case.shares_batches]
        for case in sharing:
            case.per_turn = min(each.per_turn for each in sharing)

    def _calibrate(self, case: Case) -> None:
        start = time.monotonic()
        self._sample(case, 0, 1)
        cost = time.monotonic() - start
        case.per_turn = max(1, min(int(_TURN_SECONDS / cost), _MOST_SAMPLES_PER_TURN))
        if len(case.variants) > 1:
            case.chosen = self._fastest(case, passes=3 if cost < 0.2 else 1)

    def _fastest(self, case: Case, passes: int) -> int:
        times: list[list[float]] = [[] for _ in case.variants]
        for _ in range(passes):
            self._first_batch = self._batches_taken
            for variant, taken in enumerate(times):
                taken.extend(map(max, self._sample(case, variant, min(case.per_turn, 5))))
        return min(range(len(times)), key=lambda variant: statistics.median(times[variant]))

    def _measure(self) -> None:
        schedule = self.schedule
        start = time.monotonic()
        share = (schedule.started + schedule.budget - start) / (schedule.launches - self._launch)
        for case in self._live():
            case.measurement.samples.append([])
            case.measurement.rank_samples.append([])
            if case.shares_batches:
                case.measurement.batch_sizes.append([])
        exact = min(schedule.samples, _ENOUGH_ROUNDS) if schedule.samples else 0
        rounds, last = 0, 0.0
        while cases := self._due(rounds, exact, time.monotonic() + last - start < share):
            began, self._first_batch = time.monotonic(), self._batches_taken
            for index, case in enumerate(random.sample(cases, len(cases))):
                done = (rounds + index / len(cases)) / (exact or schedule.fewest_rounds)
                if not exact and share > 0:
                    done = min(done, (time.monotonic() - start) / share)
                self._report(f"measuring, round {rounds + 1}", 0.1 + 0.9 * done)
                # An exact count is spread evenly over the rounds.
                count = len(range(rounds, schedule.samples or 0, exact or 1)) or case.per_turn
                self._turn(case, count, rounds)
            rounds, last = rounds + 1, time.monotonic() - began
            self.save(self.result)

    def _due(self, rounds: int, exact: int, time_left: bool) -> list[Case]:
        """The cases of the next round. Those of one size stop together, to be comparable."""
        if rounds < (exact or self.schedule.fewest_rounds):
            return self._live()
        if exact or not time_left or rounds >= _MOST_ROUNDS:
            return []
        unsettled = {
            case.measurement.bytes
            for case in self._live()
            if rounds < _ENOUGH_ROUNDS
            or not is_tight(summarise(case.measurement.samples[-1:]), _TIGHT)
        }
        return [case for case in self._live() if case.measurement.bytes in unsettled]

    def _turn(self, case: Case, count: int, round_number: int) -> None:
        # A short case starts cold after the others' turns, so its first sample is let go.
        cold = int(case.per_turn > 1)
        if cold and case.shares_batches:
            # Or data that repeats, such as every fourth batch being long, might never be timed.
            cold = random.Random(round_number).randint(1, 2)
        ranks = self._time(case, case.chosen, cold + count)
        samples = _per_operation(case, ranks)[cold:]
        if case.live:
            measurement = case.measurement
            measurement.rank_samples[-1].append(samples)
            measurement.samples[-1].append([max(sample) for sample in samples])
            if case.shares_batches:
                sizes = [timed.batch_sizes[cold:] for timed in ranks if timed.batch_sizes]
                measurement.batch_sizes[-1].append([[*step] for step in zip(*sizes, strict=True)])
            measurement.seconds = summarise(measurement.samples)
            self.sampled(measurement, count)
