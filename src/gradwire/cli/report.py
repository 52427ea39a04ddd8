"""Defines the command `gradwire report` and its flags."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from gradwire.errors import UsageError
from gradwire.options import flags, outputs
from gradwire.units import printable

_SUFFIXES = (".html", ".htm", ".md", ".csv")


def report(
    results: Annotated[list[Path], Argument(readable=False, help="Files written with --out.")],
    out: Annotated[
        Path | None, flags.file_option(metavar="FILE", help="Write this .html, .md or .csv file.")
    ] = None,
) -> int:
    """Turn results into one HTML page, or into Markdown or CSV.

    The page opens offline. By default it is named like the first result, with .html.
    """
    from gradwire.cli.reports import REPORTS
    from gradwire.render.document import write_report
    from gradwire.results.loading import load_for_display

    if out and out.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--out {out} names no format; end it in .html, .md or .csv")
    paths = [*dict.fromkeys(results)]
    # A report gets sent to others, so it shows folders only if two files have the same name.
    clash = len({path.name for path in paths}) < len(paths)
    loaded = {printable(str(p) if clash else p.name): load_for_display(p) for p in paths}
    out = out or paths[0].with_suffix(".html")
    (target,) = outputs.checked_outputs({"--out": out}, inputs=paths)
    assert target
    write_report(loaded, REPORTS, target)
    print(f"The report is in {out}")
    return 0
