"""What a benchmark hands to the coordinator."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from gradwire.harness.timing import RankSamples
from gradwire.launch.pool import LaunchConfig, Pool
from gradwire.results.schema import Measurement
from gradwire.results.settings import Settings

# Takes `count` samples numbered from `first`, on a pool.
Sampler = Callable[[Pool, int, int], list[RankSamples]]


def new_measurement(
    launch: LaunchConfig,
    benchmark: str,
    backend: str,
    settings: Settings,
    *,
    ranks: int,
    hosts: int,
    nbytes: int,
    calls: int = 1,
) -> Measurement:
    """Returns a row that has no samples yet. Its settings also say where it runs."""
    return Measurement(
        benchmark=benchmark,
        backend=backend,
        ranks=ranks,
        hosts=hosts,
        bytes=nbytes,
        settings=settings.to_dict() | {"device": launch.device} | launch.emulation(),
        status="ok",
        calls_per_sample=calls,
    )


def on_pool(function: Callable[..., RankSamples], *arguments: object) -> Sampler:
    return lambda pool, first, count: pool.call(function, *arguments, first, count)


@dataclass(frozen=True)
class Schedule:
    # Seconds for the whole run, from `started`. The fewest rounds are taken even if it is spent.
    budget: float
    started: float
    fewest_rounds: int
    launches: int = 1
    # Exactly this many samples per case and launch, whatever the budget.
    samples: int | None = None
    # Untimed samples, beyond those that the warm-up takes anyway.
    warm_ups: int = 0

    def share_spent(self) -> float:
        """Of the budget, and 1 once that is overrun."""
        return min((time.monotonic() - self.started) / self.budget, 1)


@dataclass(frozen=True, eq=False)
class PoolFactory:
    """How to start one pool, and check that it works."""

    start: Callable[[], AbstractContextManager[Pool]]
    check: Callable[[Pool], object] = lambda _: None
    # If it cannot start, its cases are skipped, as the user did not ask for them by name.
    optional: bool = False

    @classmethod
    def holding(cls, pool: Pool) -> "PoolFactory":
        """For ranks that outlive a benchmark. Whoever started them ends them."""
        return cls(lambda: nullcontext(pool))


@dataclass(eq=False)
class Case:
    measurement: Measurement
    source: PoolFactory
    # The warm-up picks the fastest. A figure that is computed and not measured has none.
    variants: list[Sampler]
    # The bytes that one operation must put on emulated hosts' links, all together.
    must_cross: int = 0
    # Whatever else is wanted of the ranks, once the timing is over.
    finish: Callable[[Pool], None] = lambda _: None
    # Whether its samples are steps through the user's data. Such cases all take the same steps,
    # and the number of a sample is that of its batch.
    shares_batches: bool = False
    chosen: int = 0
    per_turn: int = 1

    @property
    def live(self) -> bool:
        return self.measurement.status == "ok" and bool(self.variants)

    def drop(self, reason: str, skipped: bool = False) -> None:
        self.measurement.status = "skipped" if skipped else "failed"
        self.measurement.reason, self.measurement.seconds = reason, None
