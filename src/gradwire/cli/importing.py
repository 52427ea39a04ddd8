"""Defines the command `gradwire import` and its flags."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradwire.errors import UsageError
from gradwire.options import flags, outputs, parsing
from gradwire.results.schema import has_failed

_Count = Annotated[int | None, flags.count_option(max=10**7, help="Give this if the log lacks it.")]


def import_(
    log: str = Argument("-", metavar="[LOG]", help="Read this file; - is standard input."),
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
    """Judge the bandwidth in a log of nccl-tests, rccl-tests or OSU."""
    from gradwire.cli.reports import save_and_show
    from gradwire.importers.logs import import_log

    if ranks and hosts and hosts > ranks:
        raise UsageError(f"{ranks} ranks cannot be on {hosts} hosts; --ranks is all of them")
    path = None if log == "-" else Path(log)
    if path is None and os.isatty(0):
        raise UsageError("there is no log to read; name a file, or pipe one in")
    (out,) = outputs.checked_outputs({"--out": out}, inputs=[path or Path("/dev/stdin")])
    result = import_log(path, ranks, hosts)
    rate, ports = link or parsing.Link()
    result.environment |= {"link_bytes_per_second": rate, "link_ports": ports}
    save_and_show(result, out)
    return int(has_failed(result) or not result.complete)
