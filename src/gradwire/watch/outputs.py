"""Writes what `watch` has seen: the result, a host's records, the timeline and the report."""

import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from rich.text import Text

from gradwire.errors import GradwireError
from gradwire.render.findings import all_findings, findings
from gradwire.render.terminal import render, show
from gradwire.results.job import Stall
from gradwire.results.loading import for_display
from gradwire.results.schema import Finding, Result
from gradwire.system.files import save_json
from gradwire.system.messages import print_message
from gradwire.tracing.chrome_trace import job_trace
from gradwire.units import printable
from gradwire.watch.records import Records, records_path, reports_of
from gradwire.watch.report import REPORT, how_it_ended, render_states
from gradwire.watch.session import Session

_RECORDS_SECONDS = 30
_CONTAINERS = ("docker", "podman", "singularity", "apptainer", "enroot", "kubectl", "ssh")


def why_no_rank_attached(command: list[str], status: int) -> Finding:
    """Returns the likeliest reason that no process of the command reported."""
    program = Path(command[0]).name
    options = [word for word in command[1:3] if word[:1] == "-" and word[1:].isalpha()]
    if status:
        reason, fix = f"The command {how_it_ended(status)} first.", "See its own output for why."
    elif program.startswith("python") and any({*"IES"} & {*word} for word in options):
        reason = "Python ignores PYTHONPATH and sitecustomize under -I, -E and -S."
        fix = "Leave that option out."
    elif program in _CONTAINERS:
        reason = f"{program} starts the job where the recorder cannot follow."
        fix = "Put `gradwire watch --` in front of the command that runs in there."
    else:
        reason = "No Python process of it called init_process_group, or took an optimizer's step."
        fix = (
            "If it did so on another host or in a container, run `gradwire watch` there. If a "
            "script replaces PYTHONPATH, make it append. Python must not run under -I, -E or -S."
        )
    return Finding(id="no-ranks", message=f"No rank of the job attached. {reason}", fix=fix)


def show_stall(stall: Stall) -> None:
    """Prints the diagnosis of a hang while it lasts."""
    heading = Text(f"gradwire: {printable(stall.message)} {stall.fix}", style="bold")
    show([heading, *render_states(stall)], stderr=True)


@dataclass
class Outputs:
    """Holds the files that the user asked for. A failure to write one never reaches the job."""

    out: Path | None
    trace_file: Path | None
    _warned: bool = False
    _records_at: float = 0
    _records: Path | None = None

    def _write(self, content: object, path: Path) -> bool:
        try:
            save_json(content, path)
        except GradwireError as error:
            if not self._warned:
                print_message(f"warning: {error}")
            self._warned = True
            return False
        return True

    def _save_records(self, session: Session, out: Path, complete: bool) -> Path | None:
        """Writes this host's latest steps beside `out`, and returns the file if that worked."""
        attempt = session.collector.attempt
        assert attempt
        hung = attempt.stall and not attempt.stall.resumed and not attempt.stall.is_mismatch
        records = Records(
            complete=complete,
            environment=session.collector.result(complete, with_replay=False).environment,
            stalled_seconds=time.monotonic() - session.collector.last_progress if hung else None,
            reports=reports_of(attempt, session.local_ranks),
        )
        self._records = records_path(out, session.local_ranks)
        return self._records if self._write(records, self._records) else None

    def save_so_far(self, session: Session) -> None:
        """Rewrites the result on rank 0's host, and now and then any host's records."""
        attempt = session.collector.attempt
        if not (self.out and attempt and attempt.has_started and session.local_ranks):
            return
        if session.is_receiver:
            # Preparing steps for replays would take time from the job.
            result = session.collector.result(complete=False, with_replay=False)
            result.findings = findings(for_display(result), [REPORT])
            self._write(result, self.out)
        # A host that is lost altogether leaves only what it has written by then.
        if not session.has_other_hosts:
            self._records_at = time.monotonic() + _RECORDS_SECONDS
        elif time.monotonic() > self._records_at:
            self._save_records(session, self.out, complete=False)
            self._records_at = time.monotonic() + _RECORDS_SECONDS

    def finish(self, session: Session, status: int, command: list[str]) -> None:
        """Writes the files for the last time, and prints the report on standard error."""
        result, attempt = session.collector.result(complete=status == 0), session.collector.attempt
        result.environment["exit_status"] = status
        if attempt is None or result.job is None:
            result.findings = [why_no_rank_attached(command, status)]
            print_message(printable(str(result.findings[0])))
            # A mistyped command must not cost the result of the run before.
            if self.out and status and self.out.exists():
                print_message(f"{self.out} is left as it was")
            elif self.out:
                self._write(result, self.out)
            return
        if session.is_receiver:
            self._report(result)
            if self.trace_file:
                self._write(
                    job_trace([each for each in attempt.recent if each.source == "watch"]),
                    self.trace_file,
                )
            heard = [each for each in attempt.latest.values() if each.is_done or status == 0]
            delivered = len(heard) == attempt.world_size
        else:
            delivered = session.relay.has_delivered and status == 0
            if delivered:
                print_message("the report is on the host of rank 0")
        if delivered or not session.has_other_hosts:
            if self._records:
                self._records.unlink(missing_ok=True)
            return
        out = self.out or Path(f"watch-{datetime.now():%Y%m%d-%H%M%S}.json")
        if records := self._save_records(session, out, result.complete):
            print_message(
                f"the hosts may not have heard all of each other, so this one's records are in "
                f"{records}; `gradwire import` merges those of all hosts"
            )

    def _report(self, result: Result) -> None:
        shown = for_display(result)
        result.findings = all_findings(shown, [REPORT])
        if self.out:
            self._write(result, self.out)
        show([Text(), *render(shown, [REPORT])], stderr=True)
