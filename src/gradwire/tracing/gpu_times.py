"""Gives a GPU's times for one step, and the usual step of a run that was profiled in part."""

from statistics import median

from gradwire.results.job import Job, RankSummary

# The steps outside the profile may have a little less work than the few in it.
_LEAST_SHARE_OF_BUSY_TIME = 0.9


def gpu_seconds(rank: RankSummary, total: str) -> float:
    """Returns one step's part of one of a rank's `DEVICE_TOTALS`. It is 0 without a GPU."""
    totals = rank.device or {}
    return rank.step_seconds * totals.get(total, 0) / totals["span"] if totals.get("span") else 0


def usual_step_seconds(job: Job) -> float | None:
    """Returns the median of the timeline's steps, over a run that `watch` has profiled in part.

    That comes from the host's clock. It is None if the GPU needs longer for a step, which shows
    that the host was running ahead.
    """
    if not (job.profiled and job.source == "watch" and job.timeline.step_seconds):
        return None
    usual = median(job.timeline.step_seconds)
    busy = max((gpu_seconds(each, "compute") for each in job.ranks), default=0)
    busy += job.mean_part("transfer") * job.on_gpu
    return usual if usual >= _LEAST_SHARE_OF_BUSY_TIME * busy else None
