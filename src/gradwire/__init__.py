"""Measure, explain and cut the cost of communication in data-parallel training.

The names in `__all__` are the public interface. Everything else is internal.
"""

from typing import TYPE_CHECKING, Any

from gradwire.errors import (
    GradwireError,
    MismatchError,
    RankError,
    UnavailableError,
    UsageError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from gradwire.results.files import load_result

__all__ = [
    "GradwireError",
    "MismatchError",
    "RankError",
    "UnavailableError",
    "UsageError",
    "WaitTimeoutError",
    "load_result",
]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `gradwire --help` starts at once.
    if name == "load_result":
        from gradwire.results.files import load_result

        return load_result
    raise AttributeError(f"module 'gradwire' has no attribute {name!r}")
