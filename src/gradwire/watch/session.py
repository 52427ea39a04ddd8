"""Follows a running job: takes its reports, notices a hang, and ends the job if asked to."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gradwire.results.job import Stall
from gradwire.system.messages import print_message
from gradwire.units import format_seconds
from gradwire.watch.applied_plan import AppliedPlan
from gradwire.watch.attempt import Attempt
from gradwire.watch.collector import Collector
from gradwire.watch.hangs import diagnose
from gradwire.watch.job_process import JobProcess
from gradwire.watch.local_ranks import QUIET_SECONDS, LocalRanks
from gradwire.watch.messages import Report
from gradwire.watch.relay import Relay

_SAVE_SECONDS = 2
# By this time, every rank that makes no progress has been looked into.
_STALLED_SECONDS = 1.6 * QUIET_SECONDS
# How long the other ranks have to reach the last step of --steps, once one has.
_LAST_STEP_SECONDS = 10
# How long to wait for ranks that are still starting, before looking for them on other hosts.
_LOCAL_START_SECONDS = 2
# A rank on another host is lost if nothing is heard of it for this long.
_LOST_SECONDS = 4
# A turn of the loop that takes this long was suspended. Waits for the store take less.
_SUSPENDED_SECONDS = 5
# A job that is interrupted after this long without progress is taken to have hung.
_INTERRUPTED_STALL_SECONDS = 10


@dataclass
class Session:
    """Holds one host's view of the job. That of rank 0's host includes all other hosts."""

    job: JobProcess
    local: LocalRanks
    collector: Collector
    hang_after: float
    exit_on_hang: bool
    # Whether ranks may be on other hosts, each under a `watch` of its own.
    spans_hosts: bool
    save: Callable[[], None]
    show_stall: Callable[[Stall], None]
    plan: AppliedPlan | None = None

    def __post_init__(self) -> None:
        self.relay = Relay()
        # The ranks of the present attempt that run on this host.
        self.local_ranks: set[int] = set()
        self._first_seen = self._first_paused = self._save_at = self._diagnosed_at = 0.0
        self._stall_began: float | None = None
        # The diagnosis of a stall that is too short to report, kept in case the job dies of it.
        self._suspicion: Stall | None = None
        self._first_to_end: int | None = None
        self._heard: dict[int, float] = {}
        self._awake_at = time.monotonic()

    @property
    def is_receiver(self) -> bool:
        """Returns whether this is rank 0's host, which gets the whole report."""
        return 0 in self.local_ranks

    def run(self) -> int:
        """Follows the job to its end, and returns the status that `watch` is to exit with."""
        while (status := self.job.poll()) is None:
            self._take_reports(0.1)
            if (status := self._check_plan() or self._check_job()) is not None:
                if self.is_receiver and self.has_other_hosts:
                    self.relay.receive(stop_status=status)
                    time.sleep(0.5)  # for them to read that, before the store ends with the job
                self.job.kill(self.local.pids)
                break
            if time.monotonic() >= self._save_at:
                self.save()
                self._save_at = time.monotonic() + _SAVE_SECONDS
        else:
            deadline = time.monotonic() + 2
            while (self._take_reports(0.05) or self.local.pids) and time.monotonic() < deadline:
                pass
            self._check_plan()
            self._explain_end(failed=status != 0)
        self.relay.close()
        if self.collector.attempt:
            self.collector.attempt.analyse(without_absent=True)
        return status

    def _skip_suspension(self, now: float) -> None:
        """Restarts the clocks after `watch` itself was stopped, as with the job by Ctrl-Z."""
        if now > self._awake_at + _SUSPENDED_SECONDS:
            self._heard = dict.fromkeys(self._heard, now)
            if self._stall_began is None:
                self.collector.last_progress = now
        self._awake_at = now

    @property
    def has_other_hosts(self) -> bool:
        attempt = self.collector.attempt
        return bool(self.spans_hosts and attempt and len(self.local_ranks) < attempt.world_size)

    def _take_reports(self, seconds: float) -> bool:
        """Takes in new reports, passes them between hosts, and returns whether there were any."""
        reports = self.local.receive(seconds)
        for report in reports:
            self._add(report, is_local=True)
        attempt = self.collector.attempt
        if attempt and self.has_other_hosts:
            self._connect(attempt)
            if not self.is_receiver:
                self.relay.send(reports)
            for report in self.relay.receive() if self.is_receiver else ():
                self._add(report, is_local=False)
        # The store may end with rank 0, so that rank waits for the others' last steps.
        everyone = attempt.latest.values() if attempt else ()
        expected = attempt.world_size if attempt and self.is_receiver else 0
        if sum(each.is_done for each in everyone) >= expected or not self.has_other_hosts:
            self.local.release()
        return bool(reports)

    def _add(self, report: Report, is_local: bool) -> None:
        process = report.process
        if self.collector.begins_attempt(report):
            self._explain_end(failed=True)
            self.local_ranks, self._first_seen = set(), time.monotonic()
            self._stall_began = self._suspicion = self._first_to_end = None
        self.collector.add(report)
        assert self.collector.attempt
        known = self.collector.attempt.latest.get(process.rank)
        if process.stage == "paused" and not (known and known.process.id == process.id):
            self.local.resume(process.id)  # --steps counts no helper's steps
        if known and known.process.id == process.id:
            if is_local:
                self.local_ranks.add(process.rank)
            self._heard[process.rank] = time.monotonic()
            has_failed = report.is_done and process.stage not in ("loading", "finished")
            if has_failed and self._first_to_end is None:
                self._first_to_end = process.rank

    def _connect(self, attempt: Attempt) -> None:
        """Connects to the job's store, once the missing ranks are unlikely to be on this host."""
        processes = [attempt.latest[rank].process for rank in self.local_ranks]
        joined = [each for each in processes if each.backend]
        if not joined and time.monotonic() > self._first_seen + _LOCAL_START_SECONDS:
            joined = [each for each in processes if each.stage in ("loading", "joining")]
        if address := next((each.store for each in joined if each.store), None):
            self.relay.connect(address, attempt.restarts)

    def _check_plan(self) -> int | None:
        """Prints what the plan has changed, and returns an exit status if it has been refused."""
        for change in self.plan.read() if self.plan else ():
            print_message(f"with the plan, {change}")
        return 2 if self.plan and self.plan.refusal else None

    def _check_job(self) -> int | None:
        """Reports a hang, and returns the exit status if the job is to be ended now."""
        attempt, now = self.collector.attempt, time.monotonic()
        if attempt is None or self.relay.stop_status is not None:
            return self.relay.stop_status
        stages = [each.process.stage for each in attempt.latest.values() if not each.is_done]
        if "paused" in stages:
            self._first_paused = self._first_paused or now
            expected = attempt.world_size if self.is_receiver else len(self.local_ranks)
            # The other hosts wait for the word, since their end could make rank 0's launcher fail.
            all_paused = stages.count("paused") >= expected and not self.relay.has_receiver
            return 0 if all_paused or now > self._first_paused + _LAST_STEP_SECONDS else None
        self._check_progress(attempt, any(each.can_hang for each in attempt.latest.values()))
        is_hung = attempt.stall is not None and self._stall_began is not None
        return 1 if is_hung and self.exit_on_hang else None

    def _check_progress(self, attempt: Attempt, is_active: bool) -> None:
        # The clock is read once, since `watch` may be stopped between any two readings.
        self._skip_suspension(now := time.monotonic())
        last = self.collector.last_progress
        if attempt.stall and self._stall_began is not None and last > self._stall_began:
            resumed = f"The job went on after {format_seconds(last - self._stall_began)}."
            message = f"{attempt.stall.message} {resumed}"
            attempt.stall, self._stall_began = (
                replace(attempt.stall, resumed=True, message=message),
                None,
            )
            print_message(resumed)
        if now - last < _STALLED_SECONDS:
            self._suspicion = None
        elif is_active and self._stall_began is None and not self.relay.has_receiver:
            for rank, report in attempt.latest.items():
                if not report.is_done and now > self._heard.get(rank, now) + _LOST_SECONDS:
                    report.status = "lost"
            # Once a rank has failed, the states no longer show what the job waited for.
            if self._first_to_end is None and now > self._diagnosed_at + QUIET_SECONDS / 2:
                self._suspicion, self._diagnosed_at = diagnose(attempt, now - last), now
            if now - last >= self.hang_after:
                attempt.stall, self._stall_began = diagnose(attempt, now - last), last
                if not (self.exit_on_hang and self.is_receiver):  # or the report follows at once
                    self.show_stall(attempt.stall)
                self._save_at = 0

    def _explain_end(self, failed: bool) -> None:
        """Keeps the diagnosis of a job that has died of a stall or of a mismatch."""
        attempt, suspicion = self.collector.attempt, self._suspicion
        if attempt is None or not failed or self._stall_began is not None:
            return
        if self.job.was_signalled:
            stalled = self._diagnosed_at - self.collector.last_progress
            attempt.stall = suspicion if stalled >= _INTERRUPTED_STALL_SECONDS else attempt.stall
        # If the rank that the others wait for ends first, it has crashed, and the job has not hung.
        elif suspicion and suspicion.at_fault and self._first_to_end not in suspicion.at_fault:
            attempt.stall = suspicion
        elif (found := diagnose(attempt, 0)).is_mismatch:
            attempt.stall = found
