"""Collects the reports of one attempt of a job, and matches up the ranks' steps."""

from collections import defaultdict, deque

from msgspec.structs import replace

from gradwire.results.job import Job, Stall
from gradwire.tracing.trace import StepTrace
from gradwire.watch.messages import Process, Report
from gradwire.watch.step_matcher import StepMatcher

_BOUNDARIES = ("collective", "backward", "optimizer")
# The latest steps are kept for --trace-file and for the records, up to this many events in all.
_MOST_RECENT_EVENTS = 200_000


def _events(trace: StepTrace) -> int:
    return 10 + len(trace.phases) + len(trace.collectives)


class Attempt:
    """Holds each rank's latest report, and the summary of their steps."""

    def __init__(self, first: Process) -> None:
        self.world_size, self.restarts = first.world_size, first.restarts
        # The reports here have no steps.
        self.latest: dict[int, Report] = {}
        self.groups: dict[str, list[int]] = {}
        self.stall: Stall | None = None
        self._restart_steps(_BOUNDARIES[0])

    def _restart_steps(self, boundary: str) -> None:
        """Forgets all steps, since the ranks have found a better sign of where one ends."""
        self._boundary = boundary
        self._steps = StepMatcher(self.world_size, lambda group: len(self.members(group)))
        # A profiled step's group has more after its name, which tells its calls apart.
        self._profiled = StepMatcher(
            self.world_size, lambda group: len(self.members(group.partition("|")[0]))
        )
        self.recent: deque[StepTrace] = deque()
        self._recent_events = 0

    def members(self, group: str) -> list[int] | range:
        return self.groups.get(group) or range(self.world_size)

    @property
    def has_started(self) -> bool:
        """Returns whether any process has shown that it is a rank, and no launcher or helper."""
        return any(each.process.stage != "loading" for each in self.latest.values())

    def is_followed_by(self, process: Process) -> bool:
        """Returns whether a new process belongs to a later attempt, or to a later job."""
        earlier = self.latest.get(process.rank)
        is_taken = earlier is not None and earlier.process.stage != "loading"
        is_alike = (process.world_size, process.restarts) == (self.world_size, self.restarts)
        return is_taken or not is_alike

    def add(self, report: Report) -> None:
        """Takes a rank's report, and analyses every step that all ranks have now finished."""
        process = report.process
        self.latest[process.rank] = replace(report, steps=[])
        self.groups |= process.groups
        for trace in report.steps:
            trace.rank = process.rank
            if trace.boundary in _BOUNDARIES[_BOUNDARIES.index(self._boundary) + 1 :]:
                self._restart_steps(trace.boundary)
            if trace.boundary == self._boundary:
                (self._profiled if trace.source == "profiler" else self._steps).add(trace)
                self.recent.append(trace)
                self._recent_events += _events(trace)
        while self._recent_events > _MOST_RECENT_EVENTS:
            self._recent_events -= _events(self.recent.popleft())
        if report.steps:
            for matcher in (self._steps, self._profiled):
                matcher.summary.parameter_bytes = process.parameter_bytes
            self.analyse(without_absent=False)

    def analyse(self, without_absent: bool) -> None:
        """Analyses the steps that all ranks have sent, or all ranks that have sent any."""
        self._steps.analyse(without_absent)
        self._profiled.analyse(without_absent)

    def _is_crowded(self, emulated: bool) -> bool:
        """Returns whether any host's ranks have more threads than cores."""
        hosts: defaultdict[str, list[Process]] = defaultdict(list)
        for report in self.latest.values():
            if report.process.cores:
                hosts["" if emulated else report.process.host].append(report.process)
        return any(
            sum(each.threads for each in ranks) > len({c for each in ranks for c in each.cores})
            for ranks in hosts.values()
        )

    def _with_profiled_times(self, job: Job, hosts: dict[int, str], with_replay: bool) -> Job:
        """Returns the job with the parts of its profiled steps, if every rank has some."""
        profiled = self._profiled.summary.as_job("watch", hosts, with_replay)
        # A rank that runs a profiler of its own has none, and may well be the one at fault.
        if not profiled.measured_steps or hosts.keys() - self._profiled.newest.keys():
            return job
        for each in profiled.ranks:
            each.device = self.latest[each.rank].device or None
        # Over many steps the host keeps pace with its GPU, so its step times hold.
        timeline = replace(job.timeline, lateness=[])
        return replace(
            profiled,
            profiled=True,
            timeline=timeline,
            exchanges_gradients=job.exchanges_gradients,
            batch_imbalance=job.batch_imbalance,
        )

    def as_job(self, emulated: bool, with_replay: bool) -> Job:
        """Returns what has been seen so far. `emulated` says that all hosts are one machine."""
        processes = [report.process for report in self.latest.values()]
        hosts = {each.rank: each.host for each in processes if each.rank in self._steps.newest}
        job = self._with_profiled_times(
            self._steps.summary.as_job("watch", hosts, with_replay), hosts, with_replay
        )
        job.hosts = len({each.host for each in processes})
        job.steps = max((report.step_count for report in self.latest.values()), default=0)
        job.boundary, job.stall, job.crowded = (
            self._boundary,
            self.stall,
            self._is_crowded(emulated),
        )
        job.backend = max(each.backend for each in processes)
        job.on_gpu = any(each.on_gpu for each in processes)
        if not job.exchanges_gradients and any(each.other_library for each in processes):
            job.exchanges_gradients = None
        return job
