"""Defines every error that Gradwire raises on purpose. Each message names the fix if it has one."""


class GradwireError(Exception):
    """Serves as the base class of all of Gradwire's errors."""


class UsageError(GradwireError, ValueError):
    """Reports a bad argument, flag or file."""


class UnavailableError(GradwireError, RuntimeError):
    """Reports that this machine or installation cannot provide what was asked for."""


class RankError(GradwireError, RuntimeError):
    """Reports that a rank died, raised an exception or left its group."""


class WaitTimeoutError(RankError, TimeoutError):
    """Reports that a rank did not arrive before the deadline."""


class MismatchError(GradwireError, RuntimeError):
    """Reports that the ranks disagree on an operation, or on its length or dtype."""
