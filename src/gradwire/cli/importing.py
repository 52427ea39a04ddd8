"""Defines the command `gradwire import` and its flags."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradwire.errors import UsageError
from gradwire.options import flags, outputs, parsing
from gradwire.results.schema import has_failed

_Count = Annotated[int | None, flags.count_option(max=10**7, help="Give this if the log lacks it.")]


def _find_records(paths: list[Path | None]) -> list[Path]:
    """Returns the files of `watch` that the paths name, or none if there is only one log."""
    from gradwire.watch.records import SUFFIX

    records = []
    for path in paths:
        if path and os.path.isdir(path) and (found := sorted(path.glob(f"*{SUFFIX}"))):  # noqa: PTH112
            records += found
        elif path and path.name.endswith(SUFFIX):
            records.append(path)
        elif len(paths) > 1:
            raise UsageError(
                f"{path or '-'} is not named *{SUFFIX}, and only the records of `watch` can be "
                "merged; import one log at a time"
            )
    return records


def import_(
    log: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE]...",
            help="Read this log; - is standard input. Or merge these records of `watch`, or all "
            "in this folder.",
        ),
    ] = None,
    *,
    ranks: _Count = None,
    hosts: _Count = None,
    link: Annotated[
        parsing.Link | None,
        Option(
            metavar="RATE",
            parser=parsing.link,
            help="Judge the run against each host's rate in one direction, such as 8x400gbit.",
        ),
    ] = None,
    out: flags.Out = None,
) -> int:
    """Judge a log of nccl-tests or OSU, or merge the records of watch."""
    from gradwire.cli.reports import save_and_show
    from gradwire.importers.logs import import_log
    from gradwire.watch.records import merge_records

    if ranks and hosts and hosts > ranks:
        raise UsageError(f"{ranks} ranks cannot be on {hosts} hosts; --ranks is all of them")
    paths = [None if name == "-" else Path(name) for name in log or ["-"]]
    records = _find_records(paths)
    if not records and paths[0] is None and os.isatty(0):
        raise UsageError("there is no log to read; name a file, or pipe one in")
    inputs = records or [paths[0] or Path("/dev/stdin")]
    (out,) = outputs.checked_outputs({"--out": out}, inputs=inputs)
    result = merge_records(records) if records else import_log(paths[0], ranks, hosts)
    if link or not records:
        rate, ports = link or parsing.Link()
        result.environment |= {"link_bytes_per_second": rate, "link_ports": ports}
    save_and_show(result, out)
    return int(has_failed(result) or not result.complete)
