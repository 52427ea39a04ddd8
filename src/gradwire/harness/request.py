"""The flags of every benchmark, as checked settings."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.harness.launching import LaunchContext, Placement, open_launcher
from gradwire.options import flags, parsing
from gradwire.units import parse_duration


@dataclass(frozen=True)
class Request:
    ranks: flags.RankFlags
    started: float
    backends: list[str]
    mpiexecs: list[str]
    budget: float | None
    iters: int | None
    launches: int
    logdir: Path | None
    profile: bool

    @classmethod
    def of(cls, ranks: flags.RankFlags, given: flags.BenchFlags) -> "Request":
        if given.budget is not None and given.iters is not None:
            raise UsageError("--iters runs exactly, so --budget would do nothing; give one of them")
        return cls(
            ranks=ranks,
            started=time.monotonic(),
            backends=parsing.listed("--backend", given.backend),
            mpiexecs=parsing.listed("--mpiexec", given.mpiexec),
            budget=parsing.optional("--budget", given.budget, parse_duration),
            iters=given.iters,
            launches=given.launches,
            logdir=given.logdir,
            profile=given.profile,
        )

    def context(
        self, placement: Placement = "PACK", trains: bool = False
    ) -> AbstractContextManager[LaunchContext]:
        return open_launcher(self.ranks, self.backends, self.launches, placement, trains)
