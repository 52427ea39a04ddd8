"""Runs the user's job for a few steps under `gradwire watch`, with or without a plan."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gradwire.errors import GradwireError, UsageError
from gradwire.results.loading import load_result
from gradwire.results.schema import Result
from gradwire.system.files import read_or_empty
from gradwire.system.processes import kill_trees
from gradwire.training.plan import Plan
from gradwire.units import format_seconds, printable

_SHOWN_LINES = 12
# Runs are compared by the host's clock. On a GPU that holds only if no profile slows the host, and
# the host does not run ahead.
_VARIABLES = {"GRADWIRE_WATCH_PROFILE": "never", "GRADWIRE_WATCH_KEEP_PACE": "1"}


class JobFailedError(GradwireError):
    """Reports a run of the job that failed, hung or took too long."""

    def __init__(self, reason: str, last_lines: str = "") -> None:
        super().__init__(f"{reason}, which ends with:\n{last_lines}" if last_lines else reason)
        self.reason = reason


class PlanRefusedError(UsageError):
    """Reports a plan that `watch` could not apply to the job."""


class JobRun(NamedTuple):
    """Holds what `watch` saw of one run, and how long that took from start to end."""

    result: Result
    seconds: float


@dataclass(frozen=True)
class JobRunner:
    """Starts a command again and again. Its files go to `folder`."""

    command: list[str]
    # The flags of `watch` that all runs share, such as --ranks.
    flags: list[str]
    folder: Path
    verbose: bool

    def run(self, plan: Plan | None, steps: int, most_seconds: float) -> JobRun:
        """Ends the job after `steps`. Raises if it fails, or does not get that far in time."""
        out, log = self.folder / "job.json", self.folder / "output"
        out.unlink(missing_ok=True)
        flags = [*self.flags, "--steps", str(steps), "--exit-on-hang", "--out", str(out)]
        if plan:
            plan.save(self.folder / "plan.json")
            flags += ["--plan", str(self.folder / "plan.json")]
        start = time.monotonic()
        status = self._wait_for(flags, log, most_seconds)
        seconds, text = time.monotonic() - start, read_or_empty(log)
        if self.verbose:
            print(text, file=sys.stderr)
        if status is None:
            raise JobFailedError(
                f"the job did not finish {steps} steps in {format_seconds(most_seconds)}; "
                "raise --budget"
            )
        refusal = text.partition("gradwire: cannot apply the plan: ")[2].partition(". In the job")
        if status == 2 and refusal[0]:
            raise PlanRefusedError(printable(refusal[0].strip()))
        if status:
            last = "\n".join(map(printable, text.splitlines()[-_SHOWN_LINES:]))
            raise JobFailedError(
                f"the job ended with status {status}; --verbose shows all of its output", last
            )
        return JobRun(load_result(out), seconds)

    def _wait_for(self, flags: list[str], log: Path, most_seconds: float) -> int | None:
        """Returns the exit status of `watch`, or None if it had to be ended."""
        words = [sys.executable, "-P", "-m", "gradwire", "watch", *flags, "--", *self.command]
        with log.open("wb") as file:
            # In a session of its own the job does not see Ctrl-C, and so saves no checkpoint.
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | _VARIABLES,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(most_seconds)
            return None
        finally:
            if process.returncode is None:
                kill_trees([process.pid])
                process.wait(30)
