"""Defines the message in which the recorder reports on a rank. Hosts pass the same one on."""

from typing import Literal, NamedTuple

import msgspec

from gradwire.results.numbers import Amount, Count, Positive
from gradwire.tracing.trace import StepTrace


class Process(msgspec.Struct, kw_only=True):
    """Describes the process of one rank. It holds no variable and no argument of the job."""

    id: str
    pid: int
    host: str
    rank: Count
    world_size: Positive
    # "loading" is before init_process_group, and "joining" inside it. "paused" is after --steps.
    stage: Literal["loading", "joining", "running", "paused", "finished", "failed"]
    # Whether it is inside destroy_process_group, by when its stage is "finished".
    leaving: bool = False
    restarts: str = "0"
    backend: str = ""
    # The host and the port of the job's TCPStore.
    store: tuple[str, int] | None = None
    # The ranks of each group that is not the whole world.
    groups: dict[str, list[Count]] = {}
    parameter_bytes: Count = 0
    on_gpu: bool = False
    # Whether it has loaded a library that communicates without torch.distributed.
    other_library: bool = False
    threads: Count = 1
    cores: list[Count] = []
    versions: dict[str, str] = {}
    # Sending this signal to this thread makes the process write its stacks.
    dump_signal: int = 0
    reporter_thread: int = 0


class Frame(NamedTuple):
    """Holds one frame of a stack."""

    file: str
    line: int
    function: str
    is_user: bool


class Call(NamedTuple):
    """Holds a collective that a rank has started. `what` is its input, as in `10 x float32`."""

    group: str
    sequence: int
    op: str
    what: str
    site: str


class Report(msgspec.Struct, kw_only=True):
    """Holds a rank's newly finished steps, and its present state."""

    process: Process
    steps: list[StepTrace] = []
    step_count: Count = 0
    # It grows with every batch, backward pass and collective, and with a first step's imports.
    progress: Count = 0
    # Whether the training loop is inside a collective, and its thread, line and stack. The stack
    # is innermost first, and is given only while there is no progress.
    blocked: bool = False
    thread: int = 0
    site: str = ""
    stack: list[Frame] = []
    awaits_reply: bool = False
    # The files of the profiles that it has saved since its last report.
    profiles: list[str] = []
    # `watch` adds these on the rank's host. "silent" is a process that holds the GIL, and
    # "lost" is one on a host that no longer reports.
    status: Literal["running", "silent", "stopped", "ended", "lost"] = "running"
    calls: list[Call] = []
    # The totals of its GPU, over all of its profiles.
    device: dict[str, Amount] = {}

    @property
    def is_done(self) -> bool:
        """Returns whether the rank will take no more steps."""
        return self.status == "ended" or self.process.stage in ("finished", "failed")

    @property
    def can_hang(self) -> bool:
        """Returns whether the rank is alive, and anywhere from joining its group to leaving it."""
        is_member = self.process.stage in ("joining", "running") or self.process.leaving
        return is_member and self.status != "ended"
