"""`gradwire report`."""

from gradwire.errors import UsageError
from gradwire.options import flags
from gradwire.units import printable

_SUFFIXES = (".html", ".htm", ".md", ".csv")


def report(results: flags.ResultFiles, *, out: flags.ReportOut = None) -> int:
    """Turn results into one HTML page that opens offline, or into Markdown or CSV."""
    from gradwire.cli.reports import REPORTS
    from gradwire.options.outputs import checked_outputs
    from gradwire.render.document import write_report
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
    write_report(loaded, REPORTS, target)
    print(f"The report is in {out}")
    return 0
