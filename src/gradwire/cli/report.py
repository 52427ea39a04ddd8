"""`gradwire report`."""

from pathlib import Path
from typing import TYPE_CHECKING

from gradwire.errors import UsageError
from gradwire.options import flags
from gradwire.units import printable

if TYPE_CHECKING:
    from gradwire.results.schema import Result

_SUFFIXES = (".html", ".htm", ".md", ".csv")


def write_report(results: "dict[str, Result]", out: Path) -> None:
    """`results` are by the names of their files."""
    from gradwire.render.csv import as_csv
    from gradwire.render.html import as_html
    from gradwire.render.markdown import as_markdown
    from gradwire.system.files import write_whole

    write = {".md": as_markdown, ".csv": as_csv}.get(out.suffix.lower(), as_html)
    write_whole(out, write(results).encode())


def report(results: flags.ResultFiles, *, out: flags.ReportOut = None) -> int:
    """Turn results into one HTML page that opens offline, or into Markdown or CSV."""
    from gradwire.options.outputs import checked_outputs
    from gradwire.results.loading import load_for_display

    if out and out.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--out {out} names no format; end it in .html, .md or .csv")
    paths = [*dict.fromkeys(results)]
    # A report is for sending, so it names no folders unless it has to.
    alike = len({path.name for path in paths}) < len(paths)
    loaded = {printable(str(p) if alike else p.name): load_for_display(p) for p in paths}
    out = out or paths[0].with_suffix(".html")
    (target,) = checked_outputs({"--out": out}, inputs=paths)
    assert target
    write_report(loaded, target)
    print(f"The report is in {out}")
    return 0
