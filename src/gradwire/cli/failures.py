"""Turns any exception into the command's exit status and one line of text."""

import re
import sysconfig
import traceback
from pathlib import Path

import typer

from gradwire.errors import GradwireError, UnavailableError, UsageError
from gradwire.system.imports import describe_load_failure, memory_limit_note, one_line
from gradwire.units import printable

FAILED, BAD_USAGE = 1, 2

_PACKAGE = Path(__file__).parents[1]
_TRACEBACK = "\nTraceback (most recent call last):\n"
# Typer puts this before the message of an error that a flag's parser raised.
_FROM_PARSER = "Value error, "


def _single_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def _without_traceback(message: str) -> str:
    """Replaces a rank's traceback with the innermost line of the user's own code, if it has one."""
    summary, found, frames = message.partition(_TRACEBACK)
    if not found:
        return message
    libraries = (str(_PACKAGE), sysconfig.get_path("stdlib"), "<")
    places = [
        f" at {Path(file).name}:{line}"
        for file, line in re.findall(r'^  File "(.+)", line ([0-9]+)', frames, re.MULTILINE)
        if not file.startswith(libraries) and not re.search("(site|dist)-packages", file)
    ]
    place = places[-1] if places else ""
    return _single_line(f"{summary.rstrip('. ')}{place}; --verbose shows the traceback")


def _describe_bug(error: Exception) -> str:
    """Returns the message for an unexpected exception, with the last line of ours that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if Path(frame.filename).is_relative_to(_PACKAGE)]
    place = f"{Path(ours[-1].filename).relative_to(_PACKAGE)}:{ours[-1].lineno}"
    return (
        f"internal error at {place} ({one_line(error)}); please report it, with the traceback "
        "that PYTHONDEVMODE=1 shows"
    )


def _describe(error: Exception) -> tuple[int, str]:
    """Returns the exit status and message for any exception but a failure of the run itself."""
    if isinstance(error, typer.BadParameter) and error.message.startswith(_FROM_PARSER):
        assert error.param
        return BAD_USAGE, f"{error.param.opts[0]}: {error.message.removeprefix(_FROM_PARSER)}"
    if isinstance(error, typer.TyperException):
        message = getattr(error, "format_message", error.__str__)()
        command = getattr(getattr(error, "ctx", None), "info_name", "")
        is_file = command == "gradwire predict" and "extra argument" in message
        return BAD_USAGE, f"{message.rstrip('.')}; {'use --from FILE' if is_file else 'see --help'}"
    if isinstance(error, UsageError | UnavailableError):
        return BAD_USAGE, str(error)
    if reason := describe_load_failure(error):
        return FAILED, reason
    if isinstance(error, MemoryError):
        return FAILED, f"out of memory; {memory_limit_note() or 'use a smaller input'}"
    if isinstance(error, UnicodeEncodeError):
        # Results escape such a name, but ranks need the real one, and their messages are UTF-8.
        return BAD_USAGE, f"{error.object[:200]} is not valid UTF-8; rename it"
    if isinstance(error, OSError) and error.strerror:
        subject = f"{error.filename}: " if error.filename else "a system call failed: "
        return FAILED, subject + error.strerror
    return FAILED, _describe_bug(error)


def describe_failure(error: Exception, verbose: bool) -> tuple[int, str]:
    """Returns the exit status and the message. With `verbose`, a rank's traceback is kept."""
    if isinstance(error, GradwireError) and not isinstance(error, UsageError | UnavailableError):
        # This may quote the last lines that a dead rank printed.
        return FAILED, str(error) if verbose else _without_traceback(str(error))
    status, message = _describe(error)
    return status, _single_line(message)
