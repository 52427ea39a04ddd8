"""Shows an NCCL log's hosts and transports, and finds the faults in it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from rich.text import Text

from gradwire.render.spec import ReportSpec
from gradwire.render.tables import Part, add_row, new_table
from gradwire.results.environment import environment_of
from gradwire.results.nccl_log import NcclHost, NcclLog, NcclWarning
from gradwire.results.schema import Finding, Result
from gradwire.results.sections import NCCL_LOG, Section
from gradwire.units import counted, listed

_MOST_ROWS, _MOST_NAMES = 12, 3
# A rank prints these because another rank has failed, or after an error of its own.
_CONSEQUENCE = re.compile(
    r"(?i)closed by remote|reset by peer|broken pipe|connection refused|remote process exited"
    r"|\[Service thread\]|\[Proxy |recv failed while polling|abort|status[ =]5\b|with error 5\b"
    r"|flush|Net ?: Call to recv"
)
# Healthy jobs print these while NCCL looks for a network.
_HARMLESS = re.compile(
    r"(?i)libibverbs|plugin|NET/OFI.*(?:initializ|provider)"
    r"|Could not (?:open|find real path)|RDMA_DIRECT|missing .*iommu"
)
# What to do about a warning, by the first of these that is found in it.
_FIXES = {
    r"shared memory|/dev/shm": "Give the container more shared memory, as with --shm-size.",
    r"out of memory|Failed to CUDA": "Leave NCCL some of the GPU's memory, as by a smaller batch.",
    r"Duplicate GPU": "Give each rank a GPU of its own, with torch.cuda.set_device(local_rank).",
    r"ibv_reg_mr|ibv_create": "Raise the limit on locked memory, with ulimit -l unlimited.",
    r"Got completion|async (?:fatal )?event|ibv_modify_qp": "Check the ports, cables and switches "
    "between that host and the peer that it names, and NCCL_IB_GID_INDEX on RoCE.",
    r"Connect to|no socket interface|No route": "Set NCCL_SOCKET_IFNAME to an interface that all "
    "hosts can reach, and check the firewall.",
}
# What should be the same on all hosts.
_VERSIONS: dict[str, Callable[[NcclHost], object]] = {
    "NCCL's version": lambda host: host.nccl_version,
    "The CUDA driver": lambda host: host.driver_version,
}
_SETUPS: dict[str, Callable[[NcclHost], object]] = {
    "The network": lambda host: host.network,
    "The number of network devices": lambda host: len(host.devices),
    "GPUDirect RDMA": lambda host: (
        _over_network(host) and ("on" if "GDRDMA" in _over_network(host) else "off")
    ),
    "The transport inside a host": lambda host: "+".join(
        sorted({each.partition("/")[0] for each in host.transports if "NET" not in each})
    ),
}


def _over_network(host: NcclHost) -> str:
    return ", ".join(each for each in host.transports if "NET" in each)


def _between_hosts(host: NcclHost) -> str:
    """Returns the transports that leave the host, or its network if it logged none."""
    used = [each for each in host.transports if "NET" in each or "MNNVL" in each]
    return ", ".join(used) or host.network


def _names(hosts: list[NcclHost]) -> str:
    more = len(hosts) - _MOST_NAMES
    return listed([host.name for host in hosts[:_MOST_NAMES]] + [f"{more:,} more"] * (more > 0))


def render_nccl_log(result: Result) -> list[Part]:
    """Returns the heading, and a table in which hosts that are alike share a row."""
    log = environment_of(result).nccl
    assert log
    versions = sorted({host.nccl_version for host in log.hosts} - {""})
    ranks = counted(log.ranks, "rank") if log.ranks else "ranks that never finished starting"
    heading = f"NCCL{f' {listed(versions)}' if versions else ''} log: {ranks}"
    seen = sum(host.gpus for host in log.hosts)
    heading += f", of which {seen:,} are in the log," * (seen < log.ranks)
    rows: defaultdict[tuple[str, ...], list[NcclHost]] = defaultdict(list)
    for host in log.hosts:
        between = _between_hosts(host) * log.spans_hosts
        inside = ", ".join(each for each in host.transports if each not in between.split(", "))
        cells = inside, between, ", ".join(host.devices), host.driver_version, str(host.gpus)
        rows[tuple(cell or "-" for cell in cells)].append(host)
    titles = [
        "hosts",
        "inside a host",
        "between hosts",
        "network devices",
        "driver",
        "ranks\nper host",
    ]
    table = new_table(titles, left=5)
    for cells_of_row, hosts in [*rows.items()][:_MOST_ROWS]:
        add_row(table, [_names(hosts), *cells_of_row])
    count = sum(each.count for each in log.warnings)
    notes = [f"NCCL printed {counted(count, 'warning') if count else 'no warnings'}."]
    if len(rows) > _MOST_ROWS:
        notes.append(
            f"The result file lists {counted(len(rows) - _MOST_ROWS, 'more kind')} of host."
        )
    notes += [] if result.measurements else result.workload.get("notes", [])
    return [
        Text(f"{heading} on {counted(len(log.hosts), 'host')}\n"),
        table,
        Text(),
        *map(Text, notes),
    ]


def _sockets(log: NcclLog) -> Iterator[Finding]:
    hosts = [h for h in log.hosts if "Socket" in _between_hosts(h)]
    if not hosts or not (log.spans_hosts or any(map(_over_network, hosts))):
        return
    reason = next((f" Its log says `{h.no_rdma_reason}`." for h in hosts if h.no_rdma_reason), "")
    where, fix = (
        "between these hosts",
        "If they have RDMA ports, install libibverbs and unset NCCL_IB_DISABLE.",
    )
    if not log.spans_hosts:
        where, fix = "inside one host", "Unset NCCL_P2P_DISABLE and NCCL_SHM_DISABLE."
    elif len(hosts) < len(log.hosts):
        where = f"on {_names(hosts)}"
    yield Finding(id="slow-link", message=f"NCCL uses sockets {where}.{reason}", fix=fix)


def _differences(log: NcclLog) -> Iterator[Finding]:
    for subject, value_of in (_VERSIONS | _SETUPS).items():
        groups: defaultdict[object, list[NcclHost]] = defaultdict(list)
        for host in log.hosts:
            if value := value_of(host):
                groups[value].append(host)
        if len(groups) > 1:
            rarest = sorted(groups.items(), key=lambda each: len(each[1]))[:_MOST_NAMES]
            sides = "; ".join(f"{value} on {_names(hosts)}" for value, hosts in rarest)
            message = f"{subject} differs between hosts: {sides}."
            if subject in _VERSIONS:
                fix = "Install the same version on all hosts."
                yield Finding(id="different-versions", message=message, fix=fix)
            else:
                fix = "Check the devices and NCCL's variables on the odd hosts, or leave those out."
                yield Finding(id="hosts-differ", message=message, fix=fix)


def _first_warning(warnings: list[NcclWarning], has_failed: bool) -> Iterator[Finding]:
    """Yields the earliest warning that is neither harmless nor a mere consequence, if any is."""

    def priority(warning: NcclWarning) -> int:
        """Returns 0 for a possible cause, 1 for a consequence and 2 for a harmless warning."""
        return 2 if _HARMLESS.search(warning.text) else bool(_CONSEQUENCE.search(warning.text))

    first = min(warnings, key=priority)
    who = f"{first.host}, GPU {first.gpu}" + f" (rank {first.rank})" * (first.rank is not None)
    who = who if first.host else "a rank that it does not name"
    message = f"NCCL's first warning that matters is from {who}: `{first.text}`."
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, first.text))
    fix = next(fixes, "Mend that first, and run the job again.")
    if priority(first) == 2:
        message = f"NCCL's warnings are those that healthy jobs print too, such as `{first.text}`."
        fix = "They matter only if the transport is not the one that you expect."
    elif priority(first) == 1:
        message = (
            f"NCCL's warnings only show that a peer went away. The first is from {who}: "
            f"`{first.text}`."
        )
        fix = (
            "Look for the first error, or a kill for memory, in the log of the peer that it names."
        )
    elif later := sum(each.count for each in warnings if priority(each) < 2) - 1:
        message += f" The other {counted(later, 'warning')} may follow from it."
    yield Finding(
        id="nccl-warning",
        severity="info" if priority(first) == 2 else "error" if has_failed else "warning",
        ranks=() if first.rank is None or priority(first) else (first.rank,),
        message=message,
        fix=fix,
    )


def _findings(section: Section) -> Iterator[Finding]:
    log = environment_of(section.result).nccl
    assert log
    if log.warnings:
        yield from _first_warning(log.warnings, not section.result.complete)
    yield from (*_sockets(log), *_differences(log))


REPORT = ReportSpec(kind=NCCL_LOG, tables=render_nccl_log, findings=_findings)
