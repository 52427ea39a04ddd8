"""Joins a benchmark's flags into one request, and opens the launcher that it asks for."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass

from gradwire.errors import UsageError
from gradwire.harness.launching import LaunchContext, Placement, open_launcher
from gradwire.options.flags import BenchFlags, RankFlags


@dataclass(frozen=True, kw_only=True)
class Request(BenchFlags):
    """Holds a benchmark's flags, those about its ranks, and the time at which its budget began."""

    ranks: RankFlags
    started: float

    @classmethod
    def of(cls, ranks: RankFlags, given: BenchFlags) -> "Request":
        """Checks the flags against each other, and starts the budget's clock."""
        if given.budget is not None and given.iters is not None:
            raise UsageError("--iters runs exactly, so --budget would do nothing; give one of them")
        shared = {name: getattr(given, name) for name in BenchFlags.__dataclass_fields__}
        return cls(**shared, ranks=ranks, started=time.monotonic())

    @property
    def backends(self) -> list[str]:
        """Returns the backends that the user named, if any."""
        return list(self.backend or ())

    @property
    def mpiexecs(self) -> list[str]:
        """Returns the MPI launchers that the user named, if any."""
        return list(self.mpiexec or ())

    def context(
        self, placement: Placement = "PACK", trains: bool = False
    ) -> AbstractContextManager[LaunchContext]:
        """Returns the context in which ranks can be started. Entering it loads torch."""
        return open_launcher(self.ranks, self.backends, self.launches, placement, trains)
