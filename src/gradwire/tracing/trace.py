"""Defines the timeline of one step on one rank, which every analysis of a step reads."""

from typing import Literal, NamedTuple

import msgspec

PhaseKind = Literal["data", "compute", "optimizer"]


class Phase(NamedTuple):
    """Marks a stretch of the rank's own work. A kind may occur several times in one step."""

    kind: PhaseKind
    start: float
    end: float


class Collective(NamedTuple):
    """Marks a collective call, or a wait for calls that were started earlier."""

    op: str
    start: float
    end: float
    # Whether the step waited for it. If not, it ran on another thread, beside the compute.
    blocking: bool = True
    bytes: int | None = None


class StepTrace(msgspec.Struct, kw_only=True):
    """Holds what one rank did in one step. Times are seconds from the start of the step."""

    # The command or tool that recorded it.
    source: str
    rank: int
    step: int
    phases: list[Phase] = []
    collectives: list[Collective] = []
