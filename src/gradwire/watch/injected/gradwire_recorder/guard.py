"""Keeps a fault in the recorder from reaching the job: it costs one warning and the recording."""

import contextlib
import functools
import os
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


def guarded(function: F) -> F:
    """Makes an exception in `function` stop the recording. From then on, it returns None."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if failure is not None:
            return None
        try:
            return function(*args)
        except Exception as error:
            # The user's signal handler can run, and raise, in the middle of our code.
            frames = traceback.walk_tb(error.__traceback__)
            if any(is_user_file(frame.f_code.co_filename) for frame, _ in frames):
                raise
            stop_recording(error)
            return None

    return call  # type: ignore[return-value]
