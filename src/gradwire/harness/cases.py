"""Defines what a benchmark hands to the coordinator: its cases, their pools and a schedule."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from gradwire.harness.timing import RankSamples
from gradwire.launch.pool import Pool
from gradwire.results.schema import Measurement

# Takes samples on a pool, given the first one's number and the count. Returns each rank's times.
Sampler = Callable[[Pool, int, int], list[RankSamples]]


def on_pool(function: Callable[..., RankSamples], *arguments: object) -> Sampler:
    """Returns a sampler that calls `function(rank, *arguments, first, count)` on every rank."""
    return lambda pool, first, count: pool.call(function, *arguments, first, count)


@dataclass(frozen=True)
class Schedule:
    """Holds how long a run may take, and how many launches, rounds and samples it has."""

    # Seconds for the whole run, from `started`. `fewest_rounds` run even if the budget is spent.
    budget: float
    started: float
    fewest_rounds: int
    launches: int = 1
    # Exactly this many samples per case and launch, whatever the budget.
    samples: int | None = None
    # Untimed samples, beyond those that the warm-up takes anyway.
    warm_ups: int = 0

    def share_spent(self) -> float:
        """Returns the share of the budget that has passed, at most 1."""
        return min((time.monotonic() - self.started) / self.budget, 1)


@dataclass(frozen=True, eq=False)
class PoolFactory:
    """Starts one pool of ranks, and checks that it works."""

    start: Callable[[], AbstractContextManager[Pool]]
    check: Callable[[Pool], object] = lambda _: None
    # If true and the pool cannot start, its cases are skipped. The user did not name them.
    optional: bool = False

    @classmethod
    def holding(cls, pool: Pool) -> "PoolFactory":
        """Returns a factory that reuses a running pool. Whoever started the pool must end it."""
        return cls(lambda: nullcontext(pool))


@dataclass(eq=False)
class Case:
    """Holds one row of a result, and the means to take its samples."""

    measurement: Measurement
    factory: PoolFactory
    # Ways to run it, of which the warm-up picks the fastest. A skipped or computed row has none.
    variants: list[Sampler]
    # The bytes that one operation must send over the links of all emulated hosts together.
    must_cross: int = 0
    # Collects anything else from the ranks, once the timing is over.
    finish: Callable[[Pool], None] = lambda _: None
    # Whether its samples are steps through the user's data. Such cases all take the same steps,
    # and the number of a sample is that of its batch.
    shares_batches: bool = False
    chosen: int = 0  # the index of the variant that is measured
    samples_per_turn: int = 1

    @property
    def is_active(self) -> bool:
        """Returns whether the case is still to be timed."""
        return self.measurement.status == "ok" and bool(self.variants)

    def drop(self, reason: str, skipped: bool = False) -> None:
        """Marks the case as failed or skipped, and discards its time."""
        self.measurement.status = "skipped" if skipped else "failed"
        self.measurement.reason, self.measurement.seconds = reason, None
