"""The result format. A field that a release wrote must load in every later one."""

from typing import Annotated, Any, Literal

import msgspec

FORMAT = 1
LIMIT = "limit"
# The backends of `transfer` and `matmul` that are not in comm/.
LOCAL, TF_GRPC = "local", "tf-grpc"
# The strategies of `train` that are torch's own, and those with no synchronisation.
STOCK, ALONE = ("ddp", "zero"), ("none", "single")
PARTS = ("data", "compute", "transfer", "waiting", "optimizer")

# The bounds keep out NaN and infinity too.
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Samples = list[list[list[Seconds]]]


class Interval(msgspec.Struct, frozen=True):
    """A median and its 95% interval, whose ends are None where too little was measured."""

    median: Seconds
    low: Seconds | None = None
    high: Seconds | None = None


class Measurement(msgspec.Struct, kw_only=True):
    """One case. Its first six fields identify it."""

    benchmark: str
    backend: str
    ranks: int
    hosts: int
    bytes: int
    settings: dict[str, Any] = {}
    status: Literal["ok", "skipped", "failed"]
    reason: str | None = None
    seconds: Interval | None = None
    statistic: Literal["slowest_rank", "mean_rank"] = "slowest_rank"
    first_call_seconds: float | None = None
    calls_per_sample: int = 1
    # The way that the bytes really took, as the backend reported it.
    path: str | None = None
    # Of a sum against the same in float64, where a lossy wire type is in the run.
    relative_error: float | None = None
    # What emulated hosts' links carried for one operation, all together, headers included.
    link_bytes: int | None = None
    # Of training, by rank: seconds of a step for each of `PARTS`, and bytes held.
    parts: list[dict[str, float]] = []
    # What a step's communication takes with no compute beside it.
    exchange_seconds: Amount | None = None
    optimizer_bytes: list[int] = []
    peak_bytes: list[int] = []
    # By launch, round and sample; `rank_samples` has one more level, the rank.
    samples: Samples = []
    rank_samples: list[list[list[list[float]]]] = []


class Result(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    complete: bool
    environment: dict[str, Any] = {}
    # What was reduced: a model's counts and buckets, and any doubts about them.
    workload: dict[str, Any] = {}
    measurements: list[Measurement]
