"""The `gradwire` command. Errors are printed here, and nowhere else."""

import io
import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from gradwire.cli.allreduce import allreduce
from gradwire.errors import GradwireError, UnavailableError, UsageError

# Plain help: formatting it with Rich would double the time that it takes.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(allreduce)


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


def _dashed(argument: str) -> str:
    """A flag may be spelt with `_` or `-`. Its value is left alone."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def _stop(status: int, message: str) -> NoReturn:
    print(f"gradwire: {message}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    # A scheduler's SIGTERM gets what Ctrl-C gets: the rounds so far, and no process left.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.formatwarning = lambda message, *_, **__: f"gradwire: warning: {message}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name from a file must not end a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = [_dashed(argument) for argument in sys.argv[1:]] or ["--help"]
    try:
        status = typer.main.get_command(app).main(arguments, "gradwire", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except typer.TyperException as error:
        message = getattr(error, "format_message", error.__str__)()
        _stop(2, f"{message.rstrip('.')}; see --help")
    except (UsageError, UnavailableError) as error:
        _stop(2, " ".join(str(error).splitlines()))
    except GradwireError as error:
        _stop(1, str(error))
    if status == 130:
        _stop(130, "interrupted")
    sys.exit(status)
