"""Runs the cases of any benchmark on its pools of ranks, and fills in the result.

A launch starts the ranks afresh, warms every case up, and then runs rounds. In a round each case
gets one turn, in a random order, and a turn takes one or more samples.
"""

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
from gradwire.results.statistics import is_within, summarise
from gradwire.system.interrupts import raise_if_interrupted

# A case's turn in a round lasts about this long, or one sample if that is longer.
_TURN_SECONDS = 0.04
_MAX_SAMPLES_PER_TURN = 20
# A size is done after this many rounds, once its intervals are within the tolerance.
_ENOUGH_ROUNDS, _TOLERANCE = 10, 0.02
_MAX_ROUNDS = 200

# Takes a description of the current stage, and the share of the run that is done.
ProgressCallback = Callable[[str, float], None]
# Takes a row that has new samples, and their number.
SampleCallback = Callable[[Measurement, int], None]


def _per_operation(case: Case, ranks: list[RankSamples]) -> list[list[float]]:
    """Returns the seconds of one operation, by sample and rank."""
    calls = case.measurement.calls_per_sample
    by_sample = zip(*(timed.seconds for timed in ranks), strict=True)
    return [[seconds / calls for seconds in sample] for sample in by_sample]


@dataclass
class Coordinator:
    """Runs the launches and rounds of one benchmark."""

    result: Result
    # The pools to start. The result's environment describes the ranks of the first.
    factories: list[PoolFactory]
    # Returns the cases, which depend on the hosts that the ranks turn out to be on.
    plan: Callable[[Topology], list[Case]]
    schedule: Schedule
    # Called after every round. The caller must save once more, however the run ends.
    save: Callable[[], None]
    progress: ProgressCallback
    sampled: SampleCallback | None = None
    # The folder for flame graphs of the last launch, if any are wanted.
    profiles: Path | None = None
    _cases: list[Case] = field(default_factory=list)
    _pools: dict[PoolFactory, Pool] = field(default_factory=dict)
    _launch: int = 0
    _next_sample: int = 0
    # For cases that share batches: the first batch of this round, and the most that any has taken.
    _first_batch: int = 0
    _batches_taken: int = 0

    def run(self) -> None:
        """Adds the cases' rows to `result`. After an exception they hold the completed rounds."""
        try:
            for launch in range(self.schedule.launches):
                self._launch, self._first_batch, self._batches_taken = launch, 0, 0
                with ExitStack() as stack:
                    self._start(stack)
                    self._warm_up()
                    # Every launch is profiled, so that all are slowed alike.
                    profiled = self._profile_paths(self.profiles) if self.profiles else {}
                    for factory in profiled:
                        self._pools[factory].call(start_profile)
                    self._measure()
                    if launch == self.schedule.launches - 1:
                        for factory, path in profiled.items():
                            save_profiles(self._pools[factory], path)
                        for case in self._active():
                            case.finish(self._pools[case.factory])
        finally:
            for case in self._active():
                if case.measurement.seconds is None:
                    case.drop("the run ended before it was timed", skipped=True)

    def _active(self) -> list[Case]:
        return [case for case in self._cases if case.is_active]

    def _profile_paths(self, folder: Path) -> dict[PoolFactory, Path]:
        """Returns the path prefix of each pool's flame graphs."""
        paths = {}
        for case in self._active():
            row = case.measurement
            name = "-".join(re.findall(r"[\w.#]+", name_of(row)))
            name += f"-on-{row.ranks}" * bool(settings_of(row).strategy)
            paths[case.factory] = folder / ("main" if case.factory is self.factories[0] else name)
        return paths

    def _show_progress(self, doing: str, done: float) -> None:
        """Reports progress. `done` is the share of the current launch."""
        self.progress(doing, (self._launch + min(done, 1)) / self.schedule.launches)

    def _start(self, stack: ExitStack) -> None:
        """Starts and checks the pools. The first launch also plans the cases."""
        self._show_progress("starting ranks", 0)
        self._pools = {}
        errors: dict[PoolFactory, str] = {}

        @contextmanager
        def noting_errors(factory: PoolFactory) -> Iterator[None]:
            try:
                yield
            except GradwireError as error:
                if not factory.optional or self._launch:
                    raise
                errors[factory] = str(error).splitlines()[0]

        in_use = dict.fromkeys(case.factory for case in self._active())
        for factory in in_use if self._launch else self.factories:
            with noting_errors(factory):
                self._pools[factory] = stack.enter_context(factory.start())
        for factory, pool in self._pools.items():
            with noting_errors(factory):
                factory.check(pool)
        if self._launch:
            return
        topology = Topology.of(self._pools[self.factories[0]])
        self._cases = self.plan(topology)
        known = self.result.environment  # the doctor may have added to it, and its entries win
        self.result.environment = known | topology.for_result() | known
        self.result.environment["profiled"] = bool(self.profiles)
        self.result.measurements += [case.measurement for case in self._cases]
        for case in self._cases:
            if self.profiles:
                case.measurement.settings["profiled"] = True
            if case.factory in errors:
                case.drop(errors[case.factory], skipped=True)

    def _sample(self, case: Case, variant: int, count: int) -> list[float]:
        """Takes samples that are not recorded, and returns their seconds per operation."""
        return [*map(max, _per_operation(case, self._rank_samples(case, variant, count)))]

    def _rank_samples(self, case: Case, variant: int, count: int) -> list[RankSamples]:
        """Takes samples, and returns each rank's.

        The case fails if a result is wrong, or if its bytes bypass the emulated links.
        """
        raise_if_interrupted()
        first = self._first_batch if case.shares_batches else self._next_sample
        self._next_sample += count
        try:
            ranks = case.variants[variant](self._pools[case.factory], first, count)
        except GradwireError as error:
            case.drop(str(error).splitlines()[0])
            raise
        for rank, timed in enumerate(ranks):
            if timed.fault and case.is_active:
                case.drop(f"wrong result on rank {rank}: {timed.fault}")
        calls = case.measurement.calls_per_sample
        if variant == case.chosen:
            case.measurement.path = next((timed.path for timed in ranks if timed.path), None)
            case.measurement.ddp_options = ranks[0].ddp_options
        if settings_of(case.measurement).emulated:
            crossed = sum(timed.link_bytes for timed in ranks) // (count * calls)
            case.measurement.link_bytes = crossed
            if crossed < case.must_cross and case.is_active:
                case.drop(
                    f"it bypassed the emulated links, which carried {crossed:,} bytes of the "
                    f"{case.must_cross:,} that must cross"
                )
        self._batches_taken = max(self._batches_taken, *(timed.batches_taken for timed in ranks))
        return ranks

    def _warm_up(self) -> None:
        """Runs every case without recording its samples, and calibrates it in the first launch."""
        cases = self._active()
        for index, case in enumerate(cases):
            self._show_progress("warming up", 0.1 * index / len(cases))
            # Later launches keep the first one's choice, so that they measure the same thing.
            variants = [case.chosen] if self._launch else range(len(case.variants))
            first_calls = {variant: self._sample(case, variant, 1)[0] for variant in variants}
            if not self._launch:
                self._calibrate(case)
                # A batch of calls would spread the first call's extra time over all of them.
                if case.measurement.calls_per_sample == 1:
                    case.measurement.first_call_seconds = first_calls[case.chosen]
            if self.schedule.warm_ups:
                self._sample(case, case.chosen, self.schedule.warm_ups)
        sharing = [case for case in cases if case.shares_batches]
        for case in sharing:
            case.samples_per_turn = min(each.samples_per_turn for each in sharing)

    def _calibrate(self, case: Case) -> None:
        """Sets the number of samples in the case's turn, and chooses its fastest variant."""
        start = time.monotonic()
        self._sample(case, 0, 1)
        cost = time.monotonic() - start
        case.samples_per_turn = max(1, min(int(_TURN_SECONDS / cost), _MAX_SAMPLES_PER_TURN))
        if len(case.variants) > 1:
            case.chosen = self._fastest_variant(case, passes=3 if cost < 0.2 else 1)

    def _fastest_variant(self, case: Case, passes: int) -> int:
        times: list[list[float]] = [[] for _ in case.variants]
        for _ in range(passes):
            self._first_batch = self._batches_taken
            for variant, taken in enumerate(times):
                taken.extend(self._sample(case, variant, min(case.samples_per_turn, 5)))
        return min(range(len(times)), key=lambda variant: statistics.median(times[variant]))

    def _measure(self) -> None:
        """Runs the rounds of one launch, within that launch's part of the budget."""
        schedule = self.schedule
        start = time.monotonic()
        budget = (schedule.started + schedule.budget - start) / (schedule.launches - self._launch)
        for case in self._active():
            case.measurement.samples.append([])
            case.measurement.rank_samples.append([])
            if case.shares_batches:
                case.measurement.batch_sizes.append([])
        exact = min(schedule.samples, _ENOUGH_ROUNDS) if schedule.samples else 0
        rounds, last = 0, 0.0  # how many are done, and the seconds that the last one took
        while cases := self._next_round(rounds, exact, time.monotonic() + last - start < budget):
            began, self._first_batch = time.monotonic(), self._batches_taken
            for index, case in enumerate(random.sample(cases, len(cases))):
                done = (rounds + index / len(cases)) / (exact or schedule.fewest_rounds)
                if not exact and budget > 0:
                    done = min(done, (time.monotonic() - start) / budget)
                self._show_progress(f"measuring, round {rounds + 1}", 0.1 + 0.9 * done)
                # An exact count is spread evenly over the rounds.
                count = len(range(rounds, schedule.samples or 0, exact or 1))
                self._take_turn(case, count or case.samples_per_turn, rounds)
            rounds, last = rounds + 1, time.monotonic() - began
            self.save()

    def _next_round(self, rounds: int, exact: int, time_left: bool) -> list[Case]:
        """Returns the cases of the next round, or none if the launch is over.

        `exact` is the fixed number of rounds, or 0. Cases of one size stop together, so that they
        stay comparable.
        """
        if rounds < (exact or self.schedule.fewest_rounds):
            return self._active()
        if exact or not time_left or rounds >= _MAX_ROUNDS:
            return []
        unsettled = {
            case.measurement.bytes
            for case in self._active()
            if rounds < _ENOUGH_ROUNDS
            or not is_within(summarise(case.measurement.samples[-1:]), _TOLERANCE)
        }
        return [case for case in self._active() if case.measurement.bytes in unsettled]

    def _take_turn(self, case: Case, count: int, round_number: int) -> None:
        """Takes `count` samples of the case, and records them in its measurement."""
        # A short case starts cold after the other cases' turns, so its first sample is discarded.
        cold = int(case.samples_per_turn > 1)
        if cold and case.shares_batches:
            # With a fixed number, data that repeats (every fourth batch long) might never be timed.
            cold = random.Random(round_number).randint(1, 2)
        ranks = self._rank_samples(case, case.chosen, cold + count)
        samples = _per_operation(case, ranks)[cold:]
        if case.is_active:
            measurement = case.measurement
            measurement.rank_samples[-1].append(samples)
            measurement.samples[-1].append([max(sample) for sample in samples])
            if case.shares_batches:
                sizes = [timed.batch_sizes[cold:] for timed in ranks if timed.batch_sizes]
                measurement.batch_sizes[-1].append([[*step] for step in zip(*sizes, strict=True)])
            measurement.seconds = summarise(measurement.samples)
            if self.sampled:
                self.sampled(measurement, count)
