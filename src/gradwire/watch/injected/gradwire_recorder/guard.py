"""Keeps a fault in the recorder from reaching the job: it costs one warning and the recording."""

import contextlib
import functools
import os
import signal
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from .call_sites import is_user_file

F = TypeVar("F", bound=Callable[..., Any])

# Why recording has stopped, or None while it goes on.
failure: str | None = None


def stop_recording(reason: object) -> None:
    """Turns the recorder off in this process, and warns once."""
    global failure
    if failure is None:
        failure = repr(reason) if isinstance(reason, Exception) else str(reason)
        message = f"gradwire: warning: process {os.getpid()} is no longer recorded: {failure}\n"
        # Not `warnings.warn`, which the job may have turned into an exception.
        with contextlib.suppress(OSError):
            os.write(2, message.encode(errors="replace"))


def _is_from_signal_handler(error: Exception) -> bool:
    """Returns whether the job's own handler raised it, which can run in the middle of our code."""
    handlers = {
        getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()
    }
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(code in handlers or is_user_file(code.co_filename) for code in codes)


def guarded(function: F) -> F:
    """Makes an exception in `function` stop the recording. From then on, it returns None."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if failure is not None:
            return None
        try:
            return function(*args)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            stop_recording(error)
            return None

    return call  # type: ignore[return-value]
