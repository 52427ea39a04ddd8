"""Gives a measurement's settings types. The file stores them as an open-ended object."""

from typing import Any

import msgspec

from gradwire.results.environment import Emulation
from gradwire.results.numbers import Amount, Count, Positive, Rate
from gradwire.results.schema import WATCH, Measurement


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds the choices that tell a measurement from the others of its benchmark.

    A setting that does not apply keeps its empty default, and is left out of the file. A benchmark
    with settings that nothing else reads may add them in a subclass.
    """

    # The tensors.
    model: str = ""
    dtype: str = ""
    device: str = ""
    # "ordinary", or "shared" for the engine's own memory.
    buffers: str = ""
    bucket_bytes: Count | None = None
    packs: Count = 0
    merge_bytes: Count = 0
    merge_count: Count = 0

    # How they travel.
    library: str = ""
    algorithm: str = ""
    wire_dtype: str | None = None
    emulated: Emulation | None = None
    from_host: str = msgspec.field(default="", name="from")
    to_host: str = msgspec.field(default="", name="to")

    # How they were timed.
    iters_per_step: Count = 0
    profiled: bool = False

    # The computation in a step.
    batch_size: Count = 0
    seq_len: Count = 0
    num_features: Count = 0
    num_hidden: Count = 0

    # Training, tuning and prediction. `data` is "synthetic" or "own".
    strategy: str = ""
    data: str = ""
    devices_per_worker: Count = 0
    all_reduce_alg: str = ""
    stage: str = ""
    # For `tune -- COMMAND`: "as written", or "with a plan".
    job: str = ""
    accumulate: Count = 0
    sync_every: Count = 0
    overlap_steps: Count = 0
    outer_lr: Amount | None = None
    outer_momentum: Amount | None = None
    link_bytes_per_second: Rate | None = None
    # For a replayed job: what was changed, in words.
    change: str = ""

    # Imported logs.
    tool: str = ""
    op: str = ""
    placement: str = ""
    run: Count = 0
    clock: str = ""
    groups: Positive = 1
    guessed: bool = False
    unfinished: bool = False
    ranks_in_doubt: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings as `Measurement.settings` stores them."""
        stored: dict[str, Any] = msgspec.to_builtins(self)
        return stored


def settings_of(row: Measurement) -> Settings:
    """Returns a typed view of the row's settings."""
    return msgspec.convert(row.settings, Settings)


def measures_bandwidth(row: Measurement) -> bool:
    """Returns whether the row's time is mostly that of moving its bytes, so that it has a rate."""
    settings = settings_of(row)
    return not (settings.strategy or settings.num_features or row.benchmark in ("latency", WATCH))


def may_be_all_to_all(row: Measurement) -> bool:
    """Returns whether an imported all-gather may really be an all-to-all.

    In a log with no command line the two print alike, yet an all-to-all puts far more on a link.
    """
    return settings_of(row).guessed and row.benchmark == "allgather"
