"""Sums up any number of a job's steps in bounded memory."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean, median

from gradwire.results.job import (
    JOB_PARTS,
    OWN_PARTS,
    CollectiveSummary,
    Job,
    LongSteps,
    RankSummary,
    Timeline,
)
from gradwire.tracing.breakdown import (
    CallKey,
    communication_and_waiting,
    split_step,
    transfer_durations,
)
from gradwire.tracing.gradients import exchanges_gradients, repeated_reductions
from gradwire.tracing.replay_steps import StepSample
from gradwire.tracing.trace import SMALL_BYTES, StepTrace

# The first step includes setting the job up. DDP rebuilds its buckets in the second, and
# torch.compile often compiles once more.
WARM_UP_STEPS = 3
# A rank is late if the others wait for it for this share of the step, and for this long.
LATE_SHARE, _LEAST_LATE_SECONDS = 0.1, 2e-3
# A step is long if it takes this many times the median of the latest ones, and this much more.
_LONG_FACTOR, _LEAST_LONG_SECONDS, _LATEST_STEPS = 2, 0.02, 63
_LEAST_GC_SECONDS = 5e-3
_MOST_BINS, _MOST_KINDS = 256, 200

Parts = dict[str, float]


@dataclass
class _RankTotals:
    """Holds one rank's sums over all measured steps."""

    steps: int = 0
    parts: Parts = field(default_factory=lambda: dict.fromkeys(JOB_PARTS, 0.0))
    late_steps: int = 0
    late_seconds: float = 0
    late_parts: Parts = field(default_factory=lambda: dict.fromkeys(OWN_PARTS, 0.0))
    gc_seconds: float = 0
    gc_pauses: int = 0
    communication: float = 0
    communication_waiting: float = 0


@dataclass
class _CallTotals:
    """Holds the sums of one kind of collective, over the ranks that call it."""

    role: str
    ranks: set[int] = field(default_factory=set)
    calls: int = 0
    small_calls: int = 0
    bytes: int = 0
    transfer: float = 0
    duration: float = 0


class _Bins:
    """Keeps the sums of consecutive steps, and joins neighbouring bins when there are too many."""

    def __init__(self) -> None:
        self.width, self.count = 1, 0
        # The key None has the step's time, and a rank has its lateness.
        self.sums: list[defaultdict[int | None, float]] = []

    def add(self, seconds: float, lateness: dict[int, float]) -> None:
        if self.count == self.width * _MOST_BINS:
            for first, second in zip(self.sums[::2], self.sums[1::2], strict=True):
                for key, value in second.items():
                    first[key] += value
            self.sums, self.width = self.sums[::2], 2 * self.width
        if self.count % self.width == 0:
            self.sums.append(defaultdict(float))
        self.count += 1
        self.sums[-1][None] += seconds
        for rank, late in lateness.items():
            self.sums[-1][rank] += late

    def means(self, key: int | None) -> list[float]:
        """Returns the mean of each full bin."""
        full = self.sums[: self.count // self.width]
        return [round(each.get(key, 0) / self.width, 7) for each in full]


class JobSummary:
    """Takes each step of all ranks together, and keeps only sums."""

    def __init__(
        self, world_size: int, group_size: Callable[[str], int], warm_up: int = WARM_UP_STEPS
    ) -> None:
        """`group_size` gives the number of ranks in the group of a traced collective."""
        self._world_size, self._group_size, self._warm_up = world_size, group_size, warm_up
        self._sample = StepSample(lambda group: group_size(group) == world_size)
        self.parameter_bytes = 0
        self._steps = self._partial_steps = self._reductions = 0
        self._last_step = -1
        self._first_step: int | None = None
        self._repeated_seconds = self._gc_seconds = 0.0
        self._imbalance, self._sized_steps = 0.0, 0
        self._exchanges_gradients: bool | None = None
        self._ranks: defaultdict[int, _RankTotals] = defaultdict(_RankTotals)
        self._calls: dict[tuple[str, int, str], _CallTotals] = {}
        self._long: dict[tuple[str, tuple[int, ...]], LongSteps] = {}
        self._latest: deque[tuple[float, dict[int, Parts]]] = deque(maxlen=_LATEST_STEPS)
        self._bins = _Bins()

    def add(self, traces: list[StepTrace]) -> None:
        """Adds one step, from the trace of each rank that has one."""
        step, seconds = traces[0].step, fmean(trace.seconds for trace in traces)
        split, transfers = split_step(traces)
        parts = {trace.rank: each for trace, each in zip(traces, split, strict=True)}
        if step >= self._warm_up:
            pauses = self._add_ranks(traces, parts)
            durations = self._add_profiled(traces) if traces[0].source == "profiler" else {}
            self._add_calls(traces, transfers, durations)
            # A rank that runs behind the others may deliver a step after it was counted.
            if step > self._last_step:
                self._add_step(traces, seconds, parts, pauses, transfers)
                self._sample.offer(traces, split)
        # The first step of all sets the job up, and is no measure of a usual one.
        if step > max(self._last_step, min(self._warm_up - 1, 0)):
            self._latest.append((seconds, parts))
            self._last_step = step

    def _add_ranks(self, traces: list[StepTrace], parts: dict[int, Parts]) -> dict[int, float]:
        """Adds each rank's parts, and returns the seconds for which it collected garbage."""
        pauses = {}
        for trace in traces:
            totals = self._ranks[trace.rank]
            totals.steps += 1
            for part, value in parts[trace.rank].items():
                totals.parts[part] += value
            long = [end - at for at, end in trace.gc_pauses if end - at >= _LEAST_GC_SECONDS]
            pauses[trace.rank] = sum(long)
            totals.gc_seconds += sum(long)
            totals.gc_pauses += len(long)
        return pauses

    def _add_profiled(self, traces: list[StepTrace]) -> dict[CallKey, float]:
        """Adds how long each rank's collectives ran, and returns each one's whole transfer."""
        for trace, (whole, waiting) in zip(traces, communication_and_waiting(traces), strict=True):
            self._ranks[trace.rank].communication += whole
            self._ranks[trace.rank].communication_waiting += waiting
        return transfer_durations(traces)

    def _add_calls(
        self,
        traces: list[StepTrace],
        transfers: dict[CallKey, float],
        durations: dict[CallKey, float],
    ) -> None:
        for trace in traces:
            for call in trace.collectives:
                if call.bytes is None:  # a wait for an earlier call
                    continue
                key = call.op, self._group_size(call.group), call.site
                if key not in self._calls and len(self._calls) >= _MOST_KINDS:
                    key = *key[:2], "other lines"
                totals = self._calls.get(key) or self._calls.setdefault(key, _CallTotals(call.role))
                totals.ranks.add(trace.rank)
                totals.calls += 1
                totals.small_calls += call.bytes <= SMALL_BYTES
                totals.bytes += call.bytes
                totals.transfer += transfers.get((call.group, call.sequence), 0)
                totals.duration += durations.get((call.group, call.sequence), 0)

    def _add_step(
        self,
        traces: list[StepTrace],
        seconds: float,
        parts: dict[int, Parts],
        pauses: dict[int, float],
        transfers: dict[CallKey, float],
    ) -> None:
        """Adds what concerns the step as a whole: who was late, and how gradients travelled."""
        first = traces[0]
        self._first_step = first.step if self._first_step is None else self._first_step
        self._steps += 1
        self._partial_steps += len(traces) < self._world_size
        self._gc_seconds += max(pauses.values())
        if all(sizes := [trace.batch_elements for trace in traces]):
            self._imbalance += max(sizes) / fmean(sizes)
            self._sized_steps += 1
        if first.backward_passes and not self._exchanges_gradients:
            self._exchanges_gradients = exchanges_gradients(first, self.parameter_bytes)
        count, wasted = repeated_reductions(first, self.parameter_bytes, transfers)
        self._reductions += count
        self._repeated_seconds += wasted
        # The ranks that wait longest were on time. One of many may do so by chance.
        by_waiting = sorted(parts.values(), key=lambda each: each["waiting"])
        on_time = by_waiting[3 * len(by_waiting) // 4]
        lateness = {r: max(on_time["waiting"] - each["waiting"], 0) for r, each in parts.items()}
        self._bins.add(seconds, lateness)
        # Batches of very different sizes make long steps too, and those are uneven work.
        if self._add_if_long(traces, seconds, parts, max(pauses.values())) not in (None, "compute"):
            return
        for rank, late in lateness.items():
            late -= pauses[rank]  # garbage collection has a finding of its own
            if late >= max(LATE_SHARE * seconds, _LEAST_LATE_SECONDS):
                totals = self._ranks[rank]
                totals.late_steps += 1
                totals.late_seconds += late
                for part in OWN_PARTS:
                    totals.late_parts[part] += parts[rank][part] - on_time[part]

    def _add_if_long(
        self, traces: list[StepTrace], seconds: float, parts: dict[int, Parts], paused: float
    ) -> str | None:
        """Records the cause of a step that took far longer than usual, and returns its part."""
        usual = median(each for each, _ in self._latest) if self._latest else seconds
        lost = seconds - usual
        if seconds < _LONG_FACTOR * usual or lost < _LEAST_LONG_SECONDS:
            return None
        if paused >= lost / 2:
            return "other"
        growth = {
            (rank, part): own[part] - median(earlier)
            for rank, own in parts.items()
            for part in OWN_PARTS
            if (earlier := [step[rank][part] for _, step in self._latest if rank in step])
        }
        slowest, part = max(growth, key=growth.__getitem__, default=(traces[0].rank, "other"))
        most = growth.get((slowest, part), 0)
        ranks = tuple(sorted(rank for rank in parts if growth.get((rank, part), 0) >= most / 2))
        if most < lost / 2:
            part, ranks = "transfer", ()
        if len(ranks) == len(parts) or len(self._long) >= _MOST_KINDS:
            ranks = ()
        cause = self._long.setdefault((part, ranks), LongSteps(part=part, ranks=ranks))
        cause.count += 1
        cause.lost_seconds += lost
        cause.site = next(each.site for each in traces if each.rank == slowest) or cause.site
        return part

    def as_job(self, source: str, hosts: dict[int, str], with_replay: bool = True) -> Job:
        """Returns the means so far. `hosts` names the host of each rank that is to be listed."""
        steps, ranks = max(self._steps, 1), sorted(hosts)
        return Job(
            source=source,
            world_size=self._world_size,
            ranks=[self._rank_summary(rank, hosts[rank]) for rank in ranks],
            collectives=self._collective_summaries(),
            measured_steps=self._steps,
            partial_steps=self._partial_steps,
            exchanges_gradients=self._exchanges_gradients,
            reductions_per_update=self._reductions / steps,
            repeated_seconds=self._repeated_seconds / steps,
            batch_imbalance=self._imbalance / self._sized_steps if self._sized_steps else None,
            gc_seconds=self._gc_seconds / steps,
            long_steps=sorted(self._long.values(), key=lambda each: -each.lost_seconds),
            replay=self._sample.steps() if with_replay else [],
            timeline=Timeline(
                first_step=self._first_step or 0,
                steps_per_bin=self._bins.width,
                step_seconds=self._bins.means(None),
                lateness=[self._bins.means(rank) for rank in ranks],
            ),
        )

    def _rank_summary(self, rank: int, host: str) -> RankSummary:
        totals = self._ranks[rank]
        steps = max(totals.steps, 1)
        return RankSummary(
            rank=rank,
            host=host,
            step_seconds=sum(totals.parts.values()) / steps,
            breakdown={part: value / steps for part, value in totals.parts.items()},
            late_steps=totals.late_steps,
            late_seconds=totals.late_seconds / steps,
            late_parts={part: max(value, 0) / steps for part, value in totals.late_parts.items()},
            gc_seconds=totals.gc_seconds / steps,
            gc_pauses=totals.gc_pauses,
            communication_seconds=totals.communication / steps,
            communication_waiting_seconds=totals.communication_waiting / steps,
        )

    def _collective_summaries(self) -> list[CollectiveSummary]:
        """Returns each kind of call as a mean over the ranks that make it, the costliest first."""
        steps, found = Counter({rank: each.steps for rank, each in self._ranks.items()}), []
        for (op, size, site), totals in self._calls.items():
            count = sum(steps[rank] for rank in totals.ranks)
            summary = CollectiveSummary(
                op=op,
                group_size=size,
                site=site,
                role=totals.role,
                calls_per_step=totals.calls / count,
                small_calls_per_step=totals.small_calls / count,
                bytes_per_step=totals.bytes / count,
                transfer_seconds=totals.transfer / count,
                duration_seconds=totals.duration / count,
            )
            found.append(summary)
        return sorted(found, key=lambda each: -each.transfer_seconds)
