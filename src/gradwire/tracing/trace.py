"""Defines the timeline of one step on one rank, which every analysis of a step reads."""

from typing import Annotated, Literal, NamedTuple

import msgspec

from gradwire.results.numbers import Amount, Count

Time = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
# A call of at most this many bytes costs its latency, and next to nothing for its size.
SMALL_BYTES = 64 * 1024
# In these collectives every rank must give the same size and type.
SAME_INPUT = ("allreduce", "broadcast", "reduce", "reduce_scatter", "allgather")
PhaseKind = Literal["data", "compute", "optimizer"]


class Phase(NamedTuple):
    """Marks a stretch of the rank's own work. A kind may occur several times in one step."""

    kind: PhaseKind
    start: Time
    end: Time


class Collective(NamedTuple):
    """Marks a collective call, or a wait for calls that were started earlier."""

    op: str
    start: Time
    end: Time
    # Whether the step waited for it. If not, it ran on another thread, beside the compute.
    blocking: bool = True
    # One rank's input. A wait has none.
    bytes: Count | None = None
    # These identify the call on all ranks. Without a number, calls are matched by their order.
    group: str = ""
    sequence: int | None = None
    # The line of the user's code, and who made the call, as in `CollectiveSummary.role`.
    site: str = ""
    role: str = "other"
    # How many backward passes the step had begun by then.
    backward_pass: int = 0
    # The bytes of an element of the input, or 0 if that is not known.
    element_bytes: Count = 0
    # From a profiler: when the communication itself began and ended.
    ran: tuple[Time, Time] | None = None


class StepTrace(msgspec.Struct, kw_only=True):
    """Holds what one rank did in one step. Times are seconds from the start of the step."""

    # The command or tool that recorded it.
    source: str
    rank: int
    step: Count
    phases: list[Phase] = []
    collectives: list[Collective] = []
    # When the step began on the rank's own clock, and its length. Without a length, a step has no
    # time outside its phases.
    start: Time = 0
    seconds: Amount = 0
    backward_passes: int = 0
    # The elements of the tensors that its loaders gave, or 0 if that is not known.
    batch_elements: Count = 0
    gc_pauses: list[tuple[Time, Time]] = []
    # The line at which the rank was seen most often, which says something only for a long step.
    site: str = ""
    # What ended the step, as in `Job.boundary`.
    boundary: str = "optimizer"
