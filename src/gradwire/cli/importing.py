"""`gradwire import`."""

import os
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.options import flags, parsing
from gradwire.units import link_ports, parse_rate


def import_(
    log: flags.Log = "-",
    *,
    ranks: flags.LoggedRanks = None,
    hosts: flags.LoggedHosts = None,
    link: flags.Link = None,
    out: flags.Out = None,
) -> int:
    """Read a log of nccl-tests, rccl-tests or OSU, and say whether its bandwidth is normal."""
    from gradwire.importers.logs import import_log
    from gradwire.importers.report import REPORT
    from gradwire.options.outputs import checked_outputs
    from gradwire.render.findings import all_findings
    from gradwire.render.terminal import render, show
    from gradwire.results.schema import has_failed
    from gradwire.system.files import save_json

    rate = parsing.optional("--link", link, parse_rate)
    if ranks and hosts and hosts > ranks:
        raise UsageError(f"{ranks} ranks cannot be on {hosts} hosts; --ranks is all of them")
    path = None if log == "-" else Path(log)
    if path is None and os.isatty(0):
        raise UsageError("there is no log to read; name a file, or pipe one in")
    (out,) = checked_outputs({"--out": out}, inputs=[path or Path("/dev/stdin")])
    result = import_log(path, ranks, hosts)
    result.environment |= {"link_bytes_per_second": rate, "link_ports": link_ports(link or "")}
    if out:
        result.findings = all_findings(result, [REPORT])
        save_json(result, out)
    show(render(result, [REPORT]))
    return int(has_failed(result) or not result.complete)
