"""Defines the command `gradwire import` and its flags."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradwire.errors import UsageError
from gradwire.options import flags, outputs, parsing
from gradwire.results.schema import has_failed
from gradwire.system.files import real_path

_Count = Annotated[
    int | None, flags.count_option(max=10**7, help="Give this if the files lack it.")
]


def _find_records(paths: list[Path | None]) -> list[Path]:
    """Returns the records of `watch` that the paths name. They are not mixed with other files."""
    from gradwire.watch.records import SUFFIX

    records, others = [], []
    for path in paths:
        if path and os.path.isdir(path) and (found := sorted(path.glob(f"*{SUFFIX}"))):  # noqa: PTH112
            records += found
        elif path and path.name.endswith(SUFFIX):
            records.append(path)
        else:
            others.append(path or "-")
    if records and others:
        raise UsageError(
            f"{others[0]} is not named *{SUFFIX}, so it cannot be merged with the records of "
            "`watch`; import one kind of file at a time"
        )
    return records


def _is_input_in_folder(out: Path, folders: list[Path]) -> bool:
    """Returns whether `out` is a file in one of the folders, other than an earlier result."""
    if not (out.exists() and {*map(real_path, folders)} & {*real_path(out).parents}):
        return False
    with out.open("rb") as file:
        return file.read(10) != b'{"format":'


def import_(
    log: Annotated[
        list[str] | None,
        Argument(
            metavar="[FILE]...",
            help="Read these files, folders or tar archives, which may be gzipped; - is standard "
            "input.",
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
    """Diagnose profiler traces, flight-recorder dumps or logs.

    It reads the traces of torch.profiler, the dumps of torch's flight recorder, logs written with
    NCCL_DEBUG=INFO, the output of nccl-tests or OSU, and the records of `watch`.
    """
    from gradwire.cli.reports import save_and_show
    from gradwire.importers.files import import_files
    from gradwire.watch.records import merge_records

    if ranks and hosts and hosts > ranks:
        raise UsageError(f"{ranks} ranks cannot be on {hosts} hosts; --ranks is all of them")
    paths = [None if name == "-" else Path(name) for name in log or ["-"]]
    records = _find_records(paths)
    if not records and None in paths and os.isatty(0):
        raise UsageError("there is no log to read; name a file, or pipe one in")
    inputs = records or [path or Path("/dev/stdin") for path in paths]
    (out,) = outputs.checked_outputs({"--out": out}, inputs=inputs)
    if out and _is_input_in_folder(out, inputs):
        raise UsageError(f"--out {out} would replace a file of the folder to import; name another")
    result = merge_records(records) if records else import_files(paths, ranks, hosts, bool(link))
    if link or not records:
        rate, ports = link or parsing.Link()
        result.environment |= {"link_bytes_per_second": rate, "link_ports": ports}
    save_and_show(result, out)
    return int(has_failed(result) or not result.complete)
