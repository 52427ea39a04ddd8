"""Defines `Pool`, the interface through which every launcher runs functions on its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar

from gradwire.errors import WaitTimeoutError
from gradwire.launch.calls import decode_results, encode_call
from gradwire.units import ranks_text

# `Rank` loads torch, and this module is imported by processes that have not loaded it yet.
if TYPE_CHECKING:
    from gradwire.launch.rank import Rank

P = ParamSpec("P")
T = TypeVar("T")

# One rank's failure makes its peers fail too, and their errors can arrive before its own. A pool
# collects errors for this long, so that it can report the one that came first.
FAILURE_GRACE_SECONDS = 0.3


def timeout_error(frozen: list[int], silent: list[int]) -> WaitTimeoutError:
    """Returns the error for ranks that did not answer in time.

    It names the `frozen` ranks if any are known, since the other `silent` ranks only wait for them.
    """
    return WaitTimeoutError(
        f"{ranks_text(frozen or silent)} {'was stopped and ' if frozen else ''}"
        "did not answer in time; if one whole sample can take that long, raise --timeout"
    )


class Pool(ABC):
    """Runs functions on a set of ranks, which stay alive between calls.

    While idle, the ranks block on their control channel and use no CPU.
    """

    def call(
        self, function: Callable[Concatenate["Rank", P], T], *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        """Runs a module-level function on every rank, and returns its values in rank order.

        The first failure raises, and ends the pool.
        """
        return decode_results(function, self._exchange(encode_call(function, args, kwargs)))

    @abstractmethod
    def _exchange(self, call: bytes) -> list[bytes]:
        """Sends an encoded call to every rank, and returns the encoded values in rank order."""

    @abstractmethod
    def close(self, orderly: bool = True) -> None:
        """Ends the ranks; if `orderly`, after letting them close what they have open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(orderly=kind is None)
