"""Checks the plan of `watch --plan`, and reads what the ranks did with it."""

import json
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.system.files import read_or_empty
from gradwire.training.plan import Plan, keeps_ddp
from gradwire.training.plan_code import ddp_lines, optimizer_line
from gradwire.units import printable

REFUSED = "cannot apply the plan"


def check_applies(plan: Plan) -> None:
    """Refuses a plan that needs more than other settings for the job's DDP."""
    if not keeps_ddp(plan):
        raise UsageError(
            f"{REFUSED}: it replaces DDP, which takes a change to the job. Under Trainer, "
            "Accelerate or Lightning, call gradwire.integrations.apply_plan(trainer, plan). In "
            f"your own loop, write: {optimizer_line(plan)}"
        )


class AppliedPlan:
    """Follows the file in which this host's ranks say what they have changed, or refused."""

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._file = plan, folder / "plan"
        self.changes: list[str] = []
        self.refusal: str | None = None

    @property
    def variables(self) -> dict[str, str]:
        """Returns the environment variables that hand the plan to the job."""
        names = ("backend", "bucket_bytes", "wire_dtype")
        return {"GRADWIRE_WATCH_PLAN": json.dumps({n: getattr(self._plan, n) for n in names})}

    def read(self) -> list[str]:
        """Returns the changes that are new, and notes any refusal."""
        known = len(self.changes)
        for line in dict.fromkeys(read_or_empty(self._file).splitlines()):
            kind, text = json.loads(line) if line.endswith('"]') else ("half written", "")
            if kind == "changed" and text not in self.changes:
                self.changes.append(text)
            elif kind == "refused":
                self.refusal = self.refusal or printable(text)
        return self.changes[known:]

    def error(self) -> UsageError:
        """Returns the refusal, with the code that would carry out the plan."""
        code = "; ".join(ddp_lines(self._plan))
        return UsageError(f"{REFUSED}: {self.refusal}. In the job's own code, the plan is: {code}")
