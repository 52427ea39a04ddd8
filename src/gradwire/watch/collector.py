"""Sorts the ranks' reports into the attempts of a job, and turns those into a result."""

import time
from collections import deque
from typing import Any

from gradwire.results.job import Job
from gradwire.results.schema import Result
from gradwire.watch.attempt import Attempt
from gradwire.watch.messages import Process, Report

_MOST_EARLIER_ATTEMPTS = 20


class Collector:
    """Takes reports from any host. An elastic restart, or a second job, begins a new attempt."""

    def __init__(self, environment: dict[str, Any]) -> None:
        self._environment = environment
        self.attempt: Attempt | None = None
        self._earlier: deque[Job] = deque(maxlen=_MOST_EARLIER_ATTEMPTS)
        # The processes of earlier attempts, whose last reports may come late.
        self._retired: deque[str] = deque(maxlen=100_000)
        self.last_progress = time.monotonic()

    def begins_attempt(self, report: Report) -> bool:
        """Returns whether the report is the first of a new attempt."""
        process, attempt = report.process, self.attempt
        if attempt is None:
            return True
        known = attempt.latest.get(process.rank)
        if (known and known.process.id == process.id) or process.id in self._retired:
            return False
        if process.stage != "loading" and self._is_helper(process, attempt):
            self._retired.append(process.id)  # it stays a helper once its rank has finished
        return not self._is_helper(process, attempt) and attempt.is_followed_by(process)

    @staticmethod
    def _is_helper(process: Process, attempt: Attempt) -> bool:
        """Returns whether a new process has only inherited the variables of a rank or a task.

        A launcher never gets past importing torch. A rank's child may train, but joins no group.
        """
        if process.stage == "loading":
            restarted = (len(process.restarts), process.restarts)
            return restarted <= (len(attempt.restarts), attempt.restarts)
        known = attempt.latest.get(process.rank)
        is_taken = known is not None and known.process.stage != "loading" and not known.is_done
        return is_taken and process.stage != "joining" and not process.backend

    def add(self, report: Report) -> None:
        process = report.process
        if self.begins_attempt(report):
            if self.attempt and self.attempt.has_started:
                self._retired.extend(each.process.id for each in self.attempt.latest.values())
                self.attempt.analyse(without_absent=True)
                self._earlier.append(self._job(self.attempt, with_replay=False))
            self.attempt = Attempt(process)
        assert self.attempt
        known = self.attempt.latest.get(process.rank)
        # A process that is not in the attempt yet takes a place only if that is free.
        is_new = known is None or known.process.id != process.id
        if is_new and (process.id in self._retired or self.attempt.is_followed_by(process)):
            return
        counts = report.progress, report.step_count
        advanced = not known or counts != (known.progress, known.step_count)
        began = known and known.process.stage != process.stage and not report.is_done
        if (advanced or began) and process.stage != "loading":
            self.last_progress = time.monotonic()
        self.attempt.add(report)

    def _job(self, attempt: Attempt, with_replay: bool) -> Job:
        return attempt.as_job("emulated" in self._environment, with_replay)

    def result(self, complete: bool, with_replay: bool = True) -> Result:
        """Returns the result so far, without its findings."""
        result = Result(complete=complete, environment=dict(self._environment), measurements=[])
        if self.attempt and self.attempt.has_started:
            processes = [report.process for _, report in sorted(self.attempt.latest.items())]
            result.environment["hosts"] = [*dict.fromkeys(each.host for each in processes)]
            result.environment["versions"] = {
                **self._environment.get("versions", {}),
                **processes[0].versions,
            }
            result.job, result.earlier_attempts = (
                self._job(self.attempt, with_replay),
                [*self._earlier],
            )
        return result
