"""Runs the `gradwire` program. Errors are printed here, and nowhere else."""

import contextlib
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from gradwire.benchmarks.registry import BENCHMARKS
from gradwire.cli.compare import compare
from gradwire.cli.failures import FAILED, describe_failure
from gradwire.cli.importing import import_
from gradwire.cli.old_flags import translate
from gradwire.cli.predict import predict
from gradwire.cli.report import report
from gradwire.cli.streams import guarded_streams
from gradwire.errors import UsageError
from gradwire.launch.external.detect import detect
from gradwire.options.parsing import Command, with_flag_groups
from gradwire.system.interrupts import handle_interrupts
from gradwire.system.messages import print_message
from gradwire.watch.command import watch

_WAIT_FOR_RANK_0_SECONDS = 5

_SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 100,
    # A flag may be spelt with `_` or `-`. This leaves values, and all that follows `--`, alone.
    "token_normalize_func": lambda name: name.replace("_", "-"),
}
# The user's command is passed on untouched, from its first word on.
_TAKES_A_COMMAND: dict[str, Any] = {
    "context_settings": _SETTINGS | {"allow_extra_args": True, "allow_interspersed_args": False},
    "options_metavar": "[OPTIONS] -- COMMAND...",
}

# The help is plain text, as formatting it with Rich would double the time that it takes.
app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_SETTINGS)
_COMMANDS: dict[str, Callable[..., int]] = {
    "watch": watch,
    **{spec.name: spec.command for spec in BENCHMARKS},
    "predict": predict,
    "import": import_,
    "compare": compare,
    "report": report,
}
for _name, _command in _COMMANDS.items():
    # Typer cuts a summary that it takes from the docstring, but wraps one that it is given.
    _summary = (_command.__doc__ or "").partition("\n\n")[0]
    _own = _TAKES_A_COMMAND if _name in ("watch", "tune") else {"context_settings": _SETTINGS}
    _add = app.command(_name, cls=Command, short_help=_summary, **_own)
    _add(with_flag_groups(_command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gradwire {version('gradwire')}")
        raise typer.Exit


@app.callback()
def _gradwire(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Measure, explain and cut the cost of communication in data-parallel training."""


def _run(arguments: list[str], notify: Callable[[str], None]) -> tuple[int, str | None]:
    """Runs the command, and returns its exit status and its error message, if any."""
    try:
        command: Any = typer.main.get_command(app)
        name, *rest = arguments
        if name in command.commands:
            # This bypasses the group, whose parsing would load pydantic even for --help.
            rest = translate(name, rest, notify)
            status = command.commands[name].main(rest, f"gradwire {name}", standalone_mode=False)
        else:
            status = command.main(arguments, "gradwire", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if sys.flags.dev_mode:
            traceback.print_exc()
        return describe_failure(error, verbose="--verbose" in arguments)
    return status or 0, "interrupted" if status == 130 else None


def main() -> None:
    """Runs the command that `sys.argv` names, and exits with its status."""
    # A scheduler's SIGTERM acts as Ctrl-C does: the rounds so far are kept, and no process is left.
    handle_interrupts()
    warnings.formatwarning = lambda message, *_, **__: f"gradwire: warning: {message}\n"
    world = None
    with contextlib.suppress(UsageError):  # the command itself reports this error
        world = detect(os.environ)
    follower = world is not None and world.rank > 0
    arguments = sys.argv[1:] or ["--help"]
    with guarded_streams() as output:
        status, error = _run(arguments, (lambda _: None) if follower else print_message)
        output.flush()
        if output.error and not error:
            status = status or FAILED
            # A reader such as `head` closes the pipe on purpose, and expects silence.
            if not isinstance(output.error, BrokenPipeError):
                error = f"the output could not be written: {output.error.strerror}"
        if error and world and follower:
            # Rank 0 most likely has the same error, and on its exit the launcher ends the rest.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(_WAIT_FOR_RANK_0_SECONDS)
            error = f"rank {world.rank}: {error}"
        if error:
            print_message(error)
    if error and world:
        # A thread may be stuck in a collective, and MPI would wait for the others at exit.
        os._exit(status)
    sys.exit(status)
