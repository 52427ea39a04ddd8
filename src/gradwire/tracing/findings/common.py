"""Holds the thresholds and the phrases that several findings share."""

from gradwire.results.job import Job
from gradwire.units import format_seconds

# Times are judged from this many steps after the warm-up. A profiler seldom records so many.
FEWEST_STEPS, FEWEST_PROFILED_STEPS = 8, 3
# Each is the share of the step from which a cause is reported.
DATA_SHARE, EXPOSED_SHARE, LONG_SHARE, RARE_SHARE = 0.2, 0.2, 0.1, 0.05
LEAST_SECONDS = 1e-3


def cost_of(seconds: float, job: Job, step: float | None = None) -> str:
    """Returns `seconds` as a share of `step`, which by default is the job's mean step."""
    step = step or job.step_seconds
    return f"{format_seconds(seconds)} of a {format_seconds(step)} step ({seconds / step:.0%})"


def at_site(site: str) -> str:
    return f" at {site}" if site else ""
