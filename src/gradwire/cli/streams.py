"""Keeps a command running when a standard stream is closed, full, or a pipe with no reader."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class GuardedStream:
    """Passes text on to a stream, and records a failure to write it instead of raising one.

    The command goes on, so that it still writes the files that it was asked for.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        with self._recording_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._recording_errors():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.error = error
            # Python flushes the stream again as it exits, and would print the same error then.
            _point_at_null(self._stream.fileno(), os.O_WRONLY)


def _point_at_null(descriptor: int, mode: int) -> None:
    """Makes `descriptor` refer to /dev/null, opened with `mode`."""
    null = os.open(os.devnull, mode)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)


def _fill_closed_streams() -> None:
    """Opens the descriptors of closed streams, so that no socket or file takes their numbers."""
    if sys.stdin is None:
        _point_at_null(0, os.O_RDONLY)
    if sys.stdout is None:
        # Read-only, so that a write still fails and the loss of the output is reported.
        _point_at_null(1, os.O_RDONLY)
        sys.stdout = os.fdopen(1, "w", closefd=False)
    if sys.stderr is None:
        _point_at_null(2, os.O_WRONLY)
        sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)


@contextlib.contextmanager
def guarded_streams() -> Iterator[GuardedStream]:
    """Guards standard output and standard error, and yields the guard of standard output."""
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name from a file must not end a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    output = GuardedStream(sys.stdout)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(GuardedStream(sys.stderr)):
        yield output
