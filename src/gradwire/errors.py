"""Every error that Gradwire raises on purpose. Each message names the fix where there is one."""


class GradwireError(Exception):
    """The base of all of Gradwire's errors."""


class UsageError(GradwireError, ValueError):
    """A bad argument, flag or file."""


class UnavailableError(GradwireError, RuntimeError):
    """This machine or installation cannot provide what was asked for."""


class RankError(GradwireError, RuntimeError):
    """A rank died, raised an exception or left its group."""


class WaitTimeoutError(RankError, TimeoutError):
    """A rank did not arrive before the deadline."""


class MismatchError(GradwireError, RuntimeError):
    """The ranks disagree on an operation, or on its length or type."""
