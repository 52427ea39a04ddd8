"""Searches for the plan that makes the user's own job fastest, and confirms it on fresh runs.

Every run starts the job anew, so each is one launch. Candidates take turns, since the machine's
speed drifts. The winner of a search may have been lucky, so only the confirmation decides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from time import monotonic as _now

from gradwire.benchmarks.tune.job_runs import JobFailedError, JobRun, JobRunner, PlanRefusedError
from gradwire.errors import GradwireError, UsageError
from gradwire.results.job import Job
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import CONFIRMATION
from gradwire.results.settings import Settings
from gradwire.results.statistics import summarise
from gradwire.results.throughput import mean_step
from gradwire.training.plan import Plan
from gradwire.training.plan_code import plan_arguments
from gradwire.units import counted

SEARCH = "search"
# `watch` takes three steps to warm up.
_FEWEST_STEPS, _MOST_STEPS = 3 + 8, 200
_SEARCH_SHARE, _MOST_SEARCH_ROUNDS = 0.35, 3
_FEWEST_LAUNCHES, _MOST_LAUNCHES = 2, 10
# In the search, one more change has to gain this much, and a candidate this far behind drops out.
_GAIN_PER_CHANGE, _HOPELESS = 1.08, 1.3
# Nothing is known yet of how long the job takes to load. `watch` ends one that hangs much sooner.
_FIRST_RUN_SECONDS = 3600
_BUCKETS = (4 * 2**20, 100 * 2**20)


def _checked_job(result: Result) -> Job:
    """Returns the job of a run, or raises if it cannot be tuned."""
    job = result.job
    if job is None:
        raise UsageError(str(result.findings[0]))
    if job.world_size < 2:
        raise UsageError("one rank has no communication to tune; start 2 ranks or more")
    if not job.timeline.step_seconds:
        raise UsageError(
            f"the job ended after {counted(job.steps, 'step')}; let it take 11 or more"
        )
    if len(job.ranks) < job.world_size:
        raise UsageError(
            "some of the job's ranks are on other hosts, where tune cannot follow; run `gradwire "
            "watch` on each host and then `gradwire predict`, or tune with --emulate-hosts"
        )
    return job


@dataclass
class JobTuning:
    """Fills `result` with a row for each candidate in the search, and two for the confirmation."""

    runner: JobRunner
    result: Result
    budget: float
    # The launches of the confirmation. None stands for as many as the budget allows.
    launches: int | None
    # What the user has named. Empty lists stand for the usual backend and sizes, and no wire type.
    backends: Sequence[str]
    buckets: Sequence[int]
    wires: Sequence[str]
    progress: Callable[[str], None]
    save: Callable[[], None]
    _steps: int = _FEWEST_STEPS
    # What the latest run of each candidate took. None is the job as written.
    _costs: dict[Plan | None, float] = field(default_factory=dict)
    _rows: dict[tuple[str, Plan | None], Measurement] = field(default_factory=dict)
    # Why the job first failed with a candidate, if it has.
    _failure: str = ""

    def measure(self) -> None:
        self._started = _now()
        self.progress("running the job as it is written")
        first = self.runner.run(None, self._steps, max(self.budget, _FIRST_RUN_SECONDS))
        self._job = job = _checked_job(first.result)
        self.result.environment = first.result.environment
        # The steps may take half as long as starting the job does.
        starting = max(first.seconds - self._steps * job.step_seconds, 0)
        self._steps = min(max(int(starting / 2 / job.step_seconds), _FEWEST_STEPS), _MOST_STEPS)
        self._costs[None] = starting + self._steps * job.step_seconds
        self._record(SEARCH, None, first)
        if (least := (1 + 2 * _FEWEST_LAUNCHES) * self._costs[None]) > self._left():
            self.progress(f"this job is slow to run, so tuning takes {least:,.0f} s more at least")
        if winner := self._search():
            self._confirm(winner)
        elif self._failure:
            raise GradwireError(f"no candidate could be compared: {self._failure}")
        self.result.complete = True

    def _note(self, text: str) -> None:
        self.result.workload.setdefault("notes", []).append(text)

    def _left(self, share: float = 1) -> float:
        """Returns the seconds until this share of the budget is spent."""
        return self._started + share * self.budget - _now()

    def _record(self, stage: str, plan: Plan | None, run: JobRun) -> None:
        job, changes = _checked_job(run.result), plan or Plan()
        settings = Settings(
            model="the job",
            strategy="ddp",
            data="own",
            stage=stage,
            job="with a plan" if plan else "as written",
            bucket_bytes=changes.bucket_bytes,
            wire_dtype=changes.wire_dtype,
        )
        if (stage, plan) not in self._rows:
            self._rows[stage, plan] = Measurement(
                benchmark="train",
                backend=job.backend,
                ranks=job.world_size,
                hosts=job.host_count,
                bytes=max(round(sum(each.bytes_per_step for each in self._job.collectives)), 1),
                settings=settings.to_dict(),
                status="ok",
            )
            self.result.measurements.append(self._rows[stage, plan])
        row = self._rows[stage, plan]
        row.samples.append([[seconds] for seconds in job.timeline.step_seconds])
        row.seconds = summarise(row.samples)
        self.save()

    def _run(self, stage: str, plan: Plan | None) -> None:
        self.progress(f"{stage}: {plan_arguments(plan) if plan else 'the job as it is written'}")
        run = self.runner.run(plan, self._steps, max(self._left(), 3 * self._costs[None]))
        self._costs[plan] = run.seconds
        self._record(stage, plan, run)

    def _try(self, plan: Plan) -> bool:
        """Runs a candidate of the search. Returns whether the job worked with it."""
        try:
            self._run(SEARCH, plan)
        except PlanRefusedError as error:
            self._note(f"Left out {plan_arguments(plan)}: {error}.")
            return False
        except JobFailedError as error:
            self._failure = self._failure or f"with {plan_arguments(plan)}, {error}"
            self._note(f"Left out {plan_arguments(plan)}: {error.reason}.")
            return False
        return True

    def _score(self, plan: Plan) -> float:
        """Returns the mean step in the search, with a penalty for each change but the backend."""
        changes = (plan.bucket_bytes is not None) + (plan.wire_dtype is not None)
        return mean_step(self._rows[SEARCH, plan]) * _GAIN_PER_CHANGE**changes

    def _search(self) -> Plan | None:
        """Tries the backend, the wire types and the buckets, and then the closest ones again."""
        is_on_cpu = self._job.backend.removeprefix("cpu:") in ("gloo", "gradwire")
        own = self._job.backend.removeprefix("cpu:") if is_on_cpu else "auto"
        others = [name for name in self.backends or ["gradwire"] if is_on_cpu and name != own]
        tried = [*filter(self._try, (Plan(backend=name) for name in others))]
        base = tried[0] if tried else Plan(backend=own)
        has_ddp = any(each.role in ("ddp", "hook") for each in self._job.collectives)
        if not has_ddp:
            self._note("The job does not use DDP, so only its backend can be changed.")
        elif not self._bucket_sizes():
            self._note("The gradients are too small for the bucket size to matter.")
        untried = 0
        for name, values in (("wire_dtype", self.wires), ("bucket_bytes", self._bucket_sizes())):
            leader = min(tried, key=self._score, default=base)
            for value in values if has_ddp else ():
                # What the user has named is tried even if that leaves less for the confirmation.
                is_named = name == "wire_dtype" or self.buckets
                if tried and self._left(0.7 if is_named else _SEARCH_SHARE) < self._cost(leader):
                    untried += 1
                elif self._try(plan := replace(leader, **{name: value})):  # type: ignore[arg-type]
                    tried.append(plan)
        if untried:
            self._note(f"The budget left {counted(untried, 'candidate')} untried; raise it.")
        for _ in range(_MOST_SEARCH_ROUNDS - 1):
            best = min(map(self._score, tried), default=0)
            close = [plan for plan in tried if self._score(plan) < _HOPELESS * best]
            if len(close) > 1 and self._left(_SEARCH_SHARE) > sum(map(self._cost, close)):
                tried = [*filter(self._try, close)]
        return min(tried, key=self._score, default=None)

    def _cost(self, plan: Plan | None) -> float:
        return self._costs.get(plan, self._costs[None])

    def _bucket_sizes(self) -> Sequence[int]:
        """Returns the user's sizes, or the usual ones if the gradients fill several buckets."""
        nbytes = sum(each.bytes_per_step for each in self._job.collectives)
        return self.buckets or (_BUCKETS if nbytes > _BUCKETS[0] else ())

    def _confirm(self, winner: Plan) -> None:
        """Runs the job as written and with the winner, in turns. Each goes first half the time."""
        fit = math.floor(self._left() / (self._cost(None) + self._cost(winner)))
        launches = self.launches or min(max(fit, _FEWEST_LAUNCHES), _MOST_LAUNCHES)
        if not self.launches and fit < _FEWEST_LAUNCHES:
            self._note("Confirming took longer than the budget; raise it for a surer answer.")
        for launch, second in product(range(launches), (False, True)):
            plan = winner if (launch + second) % 2 else None
            try:
                self._run(CONFIRMATION, plan)
            except JobFailedError as error:
                who = f"with {plan_arguments(plan)}" if plan else "as it is written"
                raise GradwireError(f"in the confirmation, {who}, {error}") from None
