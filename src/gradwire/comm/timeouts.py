"""Builds the error for a rank that is late. The C++ core words its own the same way."""

from gradwire.errors import WaitTimeoutError

# A longer timeout is not advised: it cannot help ranks that wait for each other in two groups.
ADVICE = (
    "check where that rank is, and that all ranks make the same calls on the same groups in the "
    "same order"
)


def timed_out(what: str, seconds: float, late: str) -> WaitTimeoutError:
    """Returns the error for the call `what`, which waited `seconds` for the ranks `late`."""
    return WaitTimeoutError(f"{what} waited {seconds:g} s for {late}; after this timeout, {ADVICE}")
