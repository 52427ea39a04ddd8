"""Says how idle a job's GPUs are, and how long its step is when no profiler slows the host."""

from statistics import median

from gradwire.results.job import Job, RankSummary

# The steps outside the profile may have a little less work than the few in it.
_LEAST_SHARE_OF_BUSY_TIME = 0.9


def idle_seconds(rank: RankSummary) -> float:
    """Returns for how long nothing runs on a rank's GPU in a profiled step. It is 0 without one."""
    totals = rank.device or {}
    return rank.step_seconds * totals.get("idle", 0) / totals["span"] if totals.get("span") else 0


def unprofiled_step_seconds(job: Job) -> float | None:
    """Returns the usual step over the whole of a run that `watch` has profiled in part.

    That comes from the host's clock. It is None if the GPU needs longer for a step, which shows
    that the host was running ahead.
    """
    if not (job.profiled and job.source == "watch" and job.timeline.step_seconds):
        return None
    usual = median(job.timeline.step_seconds)
    totals = [(each.step_seconds, each.device or {}) for each in job.ranks]
    busy = [step * own.get("compute", 0) / own["span"] for step, own in totals if own.get("span")]
    return usual if usual >= _LEAST_SHARE_OF_BUSY_TIME * max(busy, default=0) else None
