"""Defines the result format. A field that one release wrote must load in every later one."""

from typing import Annotated, Any, Literal

import msgspec

from gradwire.results.job import Job
from gradwire.results.numbers import Amount, Count, Positive, Rate, Seconds

FORMAT = 1
LIMIT = "limit"  # the backend of the rows that hold the hardware limit
# The backends of `transfer` and `matmul` that are not in comm/.
LOCAL, TF_GRPC = "local", "tf-grpc"
WATCH = "watch"  # the benchmark of the row that stands for a watched job in reports
PARTS = ("data", "compute", "transfer", "waiting", "optimizer")

Samples = list[list[list[Seconds]]]


class Interval(msgspec.Struct, frozen=True):
    """Holds a median and its 95% interval, whose ends are None where too little was measured."""

    median: Seconds
    low: Seconds | None = None
    high: Seconds | None = None


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    """Holds what `predict` gives beside a step's time."""

    # The step's time with no communication and no sharding. None if no compute was given.
    alone_seconds: Seconds | None = None
    exposed_seconds: Amount | None = None
    # Weights, gradients and Adam's state, on one rank.
    state_bytes: Count = 0
    # Above this rate, these hosts get through more samples than one does.
    break_even_bytes_per_second: Rate | None = None
    # The compute of one micro-batch at which the efficiency would be 90%.
    needed_compute_seconds: Amount | None = None
    # What lies beyond the measurements: any of `hosts`, `ranks_per_host` and `link`.
    extrapolated: list[str] = []
    # Whether the state fits in a device's memory. None if that was not given.
    fits: bool | None = None
    # The micro-batches in a step for 90% efficiency. 0 if unknown, and None if none would do.
    needed_accumulate: Count | None = 0
    # For a replayed job: its real step, and by what share a replay of it as it was missed that.
    measured_seconds: Amount | None = None
    replay_error: Annotated[float, msgspec.Meta(ge=-1, le=1e30)] | None = None


class Measurement(msgspec.Struct, kw_only=True):
    """Holds one case's row. Its first six fields identify it, with `statistic` and `predicted`."""

    benchmark: str
    backend: str
    ranks: Positive
    # 0 where an imported log does not say.
    hosts: Count
    bytes: Count
    settings: dict[str, Any] = {}
    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    seconds: Interval | None = None
    statistic: Literal["slowest_rank", "mean_rank"] = "slowest_rank"
    first_call_seconds: Amount | None = None
    calls_per_sample: int = 1
    # Says in words how the bytes really travelled, as the backend reported it.
    path: str | None = None
    # The sum's error against the same sum in float64, if the run has a lossy wire dtype.
    relative_error: float | None = None
    # What emulated hosts' links carried for one operation, all together, headers included.
    link_bytes: Count | None = None
    # For training, by rank: a step's seconds in each of `PARTS`, and the bytes of memory held.
    parts: list[dict[str, Amount]] = []
    # What a step's communication takes with no compute beside it.
    exchange_seconds: Amount | None = None
    optimizer_bytes: list[Count] = []
    peak_bytes: list[Count] = []
    # The arguments that DDP was given as True.
    ddp_options: list[str] = []
    predicted: bool = False
    prediction: Prediction | None = None
    # By launch, round and sample; `rank_samples` has one more level, the rank.
    samples: Samples = []
    rank_samples: list[list[list[list[Amount]]]] = []
    # For training on the user's own data: each batch's size, by launch, round, step and rank.
    batch_sizes: list[list[list[list[Count]]]] = []


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """Says what is wrong, what it costs, and what to change."""

    # The kind of finding, such as `straggler`. docs/results.md lists them.
    id: str
    severity: Literal["info", "warning", "error"] = "warning"
    # The ranks at fault, and what the fault costs each step, where these are known.
    ranks: tuple[Count, ...] = ()
    seconds: Amount | None = None
    message: str
    fix: str

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


class Result(msgspec.Struct, kw_only=True):
    """Holds a whole result file. docs/results.md describes its fields."""

    format: int = FORMAT
    complete: bool
    environment: dict[str, Any] = {}
    # The model's counts and buckets, and notes about them. See `WorkloadFacts`.
    workload: dict[str, Any] = {}
    measurements: list[Measurement]
    # The findings when the file was written. Reports work them out afresh from the measurements.
    findings: list[Finding] = []
    # For `watch`: the job's last attempt, and those before an elastic restart.
    job: Job | None = None
    earlier_attempts: list[Job] = []


def has_failed(result: Result) -> bool:
    return any(row.status == "failed" for row in result.measurements)
