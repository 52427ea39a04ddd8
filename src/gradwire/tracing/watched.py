"""Finds the recorder of `gradwire watch`, so that DistributedOptimizer can report to it.

The optimizer's collectives bypass torch.distributed, where the recorder would see them by itself.
"""

import sys
from typing import Any


def watched_rank() -> Any:
    """Returns this process's `gradwire_recorder.rank.Rank`, or None if the job is not watched."""
    return getattr(sys.modules.get("gradwire_recorder.hooks"), "rank", None)
