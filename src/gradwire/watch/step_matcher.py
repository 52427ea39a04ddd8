"""Matches up the steps that the ranks send at their own pace, and sums them up."""

from collections import defaultdict
from collections.abc import Callable

from gradwire.tracing.summary import JobSummary
from gradwire.tracing.trace import StepTrace

# With this many steps waiting, ranks that have sent none are given up on; and with this many, also
# those that are merely behind.
_WAITING_FOR_ABSENT, _WAITING_FOR_SLOW = 300, 1000


class StepMatcher:
    """Holds each step until all ranks have sent it, and then adds it to `summary`."""

    def __init__(self, world_size: int, group_size: Callable[[str], int]) -> None:
        self._world_size = world_size
        self.summary = JobSummary(world_size, group_size)
        self._waiting: defaultdict[int, list[StepTrace]] = defaultdict(list)
        # The latest step of each rank that has sent any.
        self.newest: dict[int, int] = {}

    def add(self, trace: StepTrace) -> None:
        self._waiting[trace.step].append(trace)
        self.newest[trace.rank] = trace.step

    def analyse(self, without_absent: bool) -> None:
        """Analyses the steps that all ranks have sent, or all ranks that have sent any."""
        ready, has_given_up = -1, without_absent or len(self._waiting) > _WAITING_FOR_ABSENT
        if has_given_up or len(self.newest) == self._world_size:
            ready = min(self.newest.values(), default=-1)
        for step in sorted(self._waiting):
            if step > ready and len(self._waiting) <= _WAITING_FOR_SLOW:
                break
            self.summary.add(sorted(self._waiting.pop(step), key=lambda trace: trace.rank))
