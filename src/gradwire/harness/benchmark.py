"""Defines the base class of a benchmark, which lists the cases that a run is to time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gradwire.harness.backends import BackendSelection
from gradwire.harness.cases import Case, PoolFactory
from gradwire.launch.config import LaunchConfig
from gradwire.launch.topology import Topology
from gradwire.results.schema import Measurement
from gradwire.results.settings import Settings


@dataclass
class Benchmark(ABC):
    """Lists the cases of one run. A subclass adds what its own flags asked for as fields."""

    # The `benchmark` of its rows in a result.
    name: ClassVar[str]
    launch: LaunchConfig
    selection: BackendSelection

    @abstractmethod
    def cases(self, topology: Topology) -> list[Case]:
        """Returns the cases to time, given the hosts that the ranks turned out to be on."""

    def check_memory(self, topology: Topology | None) -> None:  # noqa: B027
        """Refuses a run that would not fit in memory. Before ranks start there is no `topology`."""

    @property
    def factories(self) -> list[PoolFactory]:
        """Returns the factory of each pool that the run needs, with the main pool first."""
        others = (choice.factory for choice in self.selection.choices)
        return [*dict.fromkeys([self.selection.main_pool, *others])]

    def plan(self, topology: Topology) -> list[Case]:
        """Returns the cases, after checking that the started ranks can run them."""
        self.selection = self.selection.usable_on(topology)
        self.check_memory(topology)
        return self.cases(topology)

    def new_row(
        self, backend: str, settings: Settings, ranks: int, hosts: int, nbytes: int, calls: int = 1
    ) -> Measurement:
        """Returns a row with no samples yet, each of which will time `calls` operations."""
        return Measurement(
            benchmark=self.name,
            backend=backend,
            ranks=ranks,
            hosts=hosts,
            bytes=nbytes,
            settings=settings.to_dict() | {"device": self.launch.device} | self.launch.emulation(),
            status="ok",
            calls_per_sample=calls,
        )

    def skipped_cases(self, settings: Settings, *size: int) -> list[Case]:
        """Returns a case for each backend that cannot run. `size` is passed on to `new_row`."""
        cases = []
        for backend, reason in self.selection.skipped.items():
            cases.append(Case(self.new_row(backend, settings, *size), self.selection.main_pool, []))
            cases[-1].drop(reason, skipped=True)
        return cases
