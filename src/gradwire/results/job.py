"""Defines `Result.job`, which describes a user's own job. docs/results.md explains its fields.

Times are seconds. Unless a field says otherwise, it is a mean over the steps after the warm-up.
"""

import msgspec

from gradwire.results.numbers import Amount, Count, Positive

# The parts of a step. `OWN_PARTS` are those in which a rank depends on no other.
JOB_PARTS = ("data", "compute", "transfer", "waiting", "optimizer", "other")
OWN_PARTS = ("data", "compute", "optimizer", "other")
DEVICE_TOTALS = ("span", "compute", "communication", "overlap", "idle")


class RankSummary(msgspec.Struct, kw_only=True):
    """Holds where one rank's step goes, and how often the other ranks wait for it."""

    rank: Count
    host: str = ""
    step_seconds: Amount = 0
    breakdown: dict[str, Amount] = {}
    # The totals of its GPU over all that was profiled: each of `DEVICE_TOTALS`.
    device: dict[str, Amount] | None = None
    # From a profiler: how long its collectives ran, hidden behind compute or not, and how much of
    # that was waiting for other ranks.
    communication_seconds: Amount = 0
    communication_waiting_seconds: Amount = 0
    # In how many steps it was late, and by how much in each part. Rare stalls are left out.
    late_steps: Count = 0
    late_seconds: Amount = 0
    late_parts: dict[str, Amount] = {}
    # The time and the number of its long pauses for garbage collection.
    gc_seconds: Amount = 0
    gc_pauses: Count = 0


class CollectiveSummary(msgspec.Struct, kw_only=True):
    """Holds the calls of one operation, on groups of one size, from one line of the user's code."""

    op: str
    group_size: Count
    calls_per_step: Amount
    bytes_per_step: Amount
    site: str
    # Who makes the calls: "ddp", "fsdp", Gradwire's "optimizer", "model" parallelism, or "other".
    role: str = "other"
    small_calls_per_step: Amount = 0
    transfer_seconds: Amount = 0
    # From a profiler: the whole transfer, including what compute hid.
    duration_seconds: Amount = 0


class LongSteps(msgspec.Struct, kw_only=True):
    """Holds the steps that took far longer than usual, for one cause."""

    part: str
    # The ranks on which that part grew. It is empty if it grew on all.
    ranks: tuple[Count, ...] = ()
    count: Count = 0
    # What these steps took beyond the usual, all together.
    lost_seconds: Amount = 0
    site: str = ""


class Timeline(msgspec.Struct, kw_only=True):
    """Holds the course of the run, in a bounded number of bins of consecutive steps."""

    first_step: Count = 0
    steps_per_bin: Positive = 1
    step_seconds: list[Amount] = []
    # By rank as in `Job.ranks`, and then by bin: how long the others waited for it.
    lateness: list[list[Amount]] = []


class RankState(msgspec.Struct, kw_only=True):
    """Holds where some ranks were when the job made no progress."""

    ranks: list[Count]
    doing: str
    # Each line is a frame, innermost last.
    stack: list[str] = []


class Stall(msgspec.Struct, kw_only=True):
    """Holds the diagnosis of a job that made no progress, or that died of a mismatch."""

    is_mismatch: bool = False
    resumed: bool = False
    at_fault: tuple[Count, ...] = ()
    message: str
    fix: str
    states: list[RankState] = []


class ReplayCall(msgspec.Struct, array_like=True, frozen=True):
    """Holds one collective of all ranks, in a step that is kept for `predict`."""

    op: str
    # One rank's input, and the bytes of an element of it, or 0 if that is not known.
    bytes: Count
    element_bytes: Count
    role: str
    backward_pass: Count
    # Its transfer: the part that any call takes, and the part that grows with its bytes.
    latency: Amount
    sending: Amount


class ReplayRank(msgspec.Struct, kw_only=True):
    """Holds a rank's own work in one step, on a clock that stops while collectives hold it up."""

    rank: Count
    # How long after the earliest rank it began the step.
    start: Amount = 0
    # For each of the step's calls: when the rank starts it, and when it needs the result.
    launches: list[Amount]
    waits: list[Amount]
    seconds: Amount
    # The part of `seconds` that a further micro-batch would repeat: data, forward and backward.
    batch_seconds: Amount


class ReplayStep(msgspec.Struct, kw_only=True):
    """Holds one real step, in the form in which `predict` replays it."""

    seconds: Amount
    backward_passes: Count
    calls: list[ReplayCall]
    ranks: list[ReplayRank]
    # The mean time for which the calls that are not replayed, those of smaller groups, held it up.
    fixed_seconds: Amount = 0


class Job(msgspec.Struct, kw_only=True):
    """Holds all that was seen of one attempt of a job."""

    source: str
    world_size: Positive
    steps: Count = 0
    ranks: list[RankSummary] = []
    collectives: list[CollectiveSummary] = []
    # The steps after the warm-up, and how many of them lacked some rank's record.
    measured_steps: Count = 0
    partial_steps: Count = 0
    # What ended a step: an "optimizer", a "backward" pass, a "collective" that came again, the
    # "profiler" with its step(), or the end of the "trace".
    boundary: str = "optimizer"
    backend: str = ""
    on_gpu: bool = False
    # Whether a profiler gave the times, and not the host's clock.
    profiled: bool = False
    # A trace may lack the collectives' sizes, which are then given as 0.
    has_sizes: bool = True
    # Whether a trace's calls could not be matched with the same calls on the other ranks.
    unmatched: bool = False
    # The number of hosts, where the ranks' hosts do not show it. 0 if it is not known.
    hosts: Count = 0
    # Whether some host's ranks have more threads than cores.
    crowded: bool = False
    # None if the job has no backward pass, or may exchange gradients through another library.
    exchanges_gradients: bool | None = None
    # How often the same gradients are reduced for one update, and what all but the last time cost.
    reductions_per_update: Amount = 0
    repeated_seconds: Amount = 0
    # The largest of the ranks' batches over their mean. None if their sizes are not known.
    batch_imbalance: Amount | None = None
    # What garbage collection adds to a step.
    gc_seconds: Amount = 0
    long_steps: list[LongSteps] = []
    timeline: Timeline = msgspec.field(default_factory=Timeline)
    stall: Stall | None = None
    # Steps from all over the run, for `predict`.
    replay: list[ReplayStep] = []

    @property
    def has_only_launch_times(self) -> bool:
        """Returns whether the times are from the host's clock, which says little about a GPU."""
        return self.on_gpu and not self.profiled

    @property
    def host_count(self) -> int:
        """Returns the number of hosts, or 0 if it is not known."""
        names = {each.host for each in self.ranks}
        return self.hosts or (
            len(names) if all(names) and len(self.ranks) == self.world_size else 0
        )

    @property
    def step_seconds(self) -> float:
        """Returns the mean time of a step over all ranks, or 0 if none was measured."""
        return sum(each.step_seconds for each in self.ranks) / max(len(self.ranks), 1)

    def mean_part(self, part: str) -> float:
        """Returns the mean over all ranks of one part of the step."""
        return sum(each.breakdown.get(part, 0) for each in self.ranks) / max(len(self.ranks), 1)
