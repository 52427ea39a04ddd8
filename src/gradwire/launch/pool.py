"""What every launcher supplies: ranks that wait for functions to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from gradwire.errors import WaitTimeoutError
from gradwire.launch.calls import decode_answers, encode_call
from gradwire.units import ranks_text

if TYPE_CHECKING:
    from gradwire.launch.rank import Rank

P = ParamSpec("P")
T = TypeVar("T")

# Importing torch from a cold network disk can take this long, whatever the timeout.
START_SECONDS = 120.0
# One rank's failure makes its peers fail too. This is how long to look for the first.
INQUEST_SECONDS = 0.3


def silence(frozen: list[int], silent: list[int]) -> WaitTimeoutError:
    """A frozen rank is the cause, where one is known; the others only wait for it."""
    return WaitTimeoutError(
        f"{ranks_text(frozen or silent)} {'was stopped and ' if frozen else ''}"
        "did not answer in time; if one whole sample can take that long, raise --timeout"
    )


class LaunchConfig(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked of the ranks."""

    ranks: int
    timeout: float
    device: str = "cpu"
    threads: int | None = None
    verbose: bool = False
    launcher: str = "local"
    # The ranks of each emulated host, and each one's link in bytes a second if they are shaped.
    emulated: tuple[int, ...] = ()
    links: tuple[float, ...] = ()
    # A real link to judge by: a host's total in bytes a second, and the ports that make it up.
    link: float | None = None
    link_ports: int = 1
    # Whether ranks that mpirun or srun started should start MPI.
    with_mpi: bool = False
    # A Ray cluster to run on, in place of an embedded Ray.
    ray_address: str | None = None
    # Ray's strategy. STRICT_SPREAD puts one rank on every node, whatever `ranks` says.
    placement: str = "PACK"
    # Where local ranks can be had without importing torch for each.
    fork_server: str | None = None

    def emulation(self) -> dict[str, Any]:
        """The settings that keep an emulated figure from being taken for a real one."""
        if not self.emulated:
            return {}
        return {"emulated": {"ranks": self.emulated, "link_bytes_per_second": self.links}}

    def emulated_host(self, rank: int) -> int | None:
        hosts = [host for host, ranks in enumerate(self.emulated) for _ in range(ranks)]
        return hosts[rank] if hosts else None

    @property
    def patience(self) -> float:
        """How long a rank may be silent. Its peers' own errors say more, so they come first."""
        return 1.5 * self.timeout + 5


class Pool(ABC):
    """While idle, its ranks block on their control channel and use no core."""

    def call(
        self, function: Callable[Concatenate["Rank", P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Runs a module-level function on every rank, and returns its values in rank order.

        The first failure raises, and ends the pool.
        """
        return decode_answers(function, self._exchange(encode_call(function, args, kwargs)))

    @abstractmethod
    def _exchange(self, call: bytes) -> list[bytes]: ...

    @abstractmethod
    def close(self, orderly: bool = True) -> None:
        """Ends the ranks; if `orderly`, after letting them close what they have open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(orderly=kind is None)
