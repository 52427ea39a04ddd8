"""Finds faults in how a cluster or a job was set up, from a result's environment."""

from collections.abc import Iterator

from gradwire.results.environment import Environment, environment_of
from gradwire.results.schema import Finding, Result
from gradwire.system.network import is_loopback
from gradwire.units import format_rate, listed, ranks_text

# A link is slow if it delivers less than this share of what it should.
SLOW_LINK = 0.7
_MAX_NAMES = 4


def _different_versions(machine: Environment) -> Iterator[Finding]:
    """Yields a finding for each package whose version is not the same on all ranks."""
    for package in dict.fromkeys(name for facts in machine.ranks for name in facts.versions):
        users: dict[str, list[int]] = {}
        for facts in machine.ranks:
            users.setdefault(facts.versions.get(package, "none"), []).append(facts.rank)
        if len(users) > 1:
            sides = "; ".join(f"{version} on {ranks_text(who)}" for version, who in users.items())
            yield Finding(
                id="different-versions",
                message=f"The versions of {package} differ: {sides}.",
                fix="Install the same one everywhere.",
            )


def _loopback_addresses(machine: Environment) -> Iterator[Finding]:
    """Yields the hosts of a cluster that offer, or would offer, an address of their loopback."""
    if len(machine.hosts) < 2:
        return
    fix = "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME there to"
    for facts in machine.ranks:
        name, resolved = machine.name_of_host(facts.host), facts.name_resolves_to
        if is_loopback(facts.address):
            yield Finding(
                id="loopback-address",
                severity="error",
                message=f"{name} offers the loopback address {facts.address}, which no other host "
                "can reach.",
                fix=f"{fix} an interface that leads to the others.",
            )
        elif resolved and is_loopback(resolved) and not facts.interface_named:
            yield Finding(
                id="loopback-address",
                message=f"The name of {name} resolves to the loopback address {resolved}, which "
                "torch would offer to other hosts.",
                fix=f"{fix} {facts.interface}, or correct /etc/hosts.",
            )


def _socket_transports(machine: Environment) -> Iterator[Finding]:
    """Yields the hosts on which NCCL uses sockets although they have RDMA."""
    for facts in machine.ranks:
        if facts.rdma_ports and "NET/Socket" in facts.nccl_transport:
            yield Finding(
                id="slow-link",
                message=f"NCCL uses sockets on {machine.name_of_host(facts.host)}, although RDMA "
                f"port {facts.rdma_ports[0]} is active.",
                fix="Install libibverbs, and unset NCCL_IB_DISABLE.",
            )


def host_faults(machine: Environment) -> list[Finding]:
    """Returns what is wrong with the hosts' versions, addresses and transports."""
    checks = (_different_versions, _loopback_addresses, _socket_transports)
    return [*dict.fromkeys(finding for check in checks for finding in check(machine))]


def _slow_emulated_link(result: Result, machine: Environment) -> Iterator[Finding]:
    """Yields the emulated host whose link is shaped to a much lower rate than the best."""
    rates = machine.emulated.link_bytes_per_second if machine.emulated else []
    # If the doctor has measured the links, it says this better.
    measured = any(row.benchmark == "bandwidth" for row in result.measurements)
    if rates and min(rates) < SLOW_LINK * max(rates) and not measured:
        yield Finding(
            id="slow-link",
            message=f"{machine.name_of_host(rates.index(min(rates)))} has a slow link: "
            f"{format_rate(min(rates))}, against {format_rate(max(rates))} elsewhere. Every "
            "all-reduce goes at its pace.",
            fix="Give it a faster --link.",
        )


def _logged_jobs(result: Result, machine: Environment) -> Iterator[Finding]:
    """Yields the jobs of an imported log that did not finish, or did not test the network."""
    for failure in result.workload.get("failures", []):
        yield Finding(
            id="incomplete-run",
            severity="error",
            message=f"Incomplete: {failure}",
            fix="Run it again once the cause is fixed, and import the whole log.",
        )
    jobs = [job for job in machine.jobs if job.hosts]
    # NCCL's own lines say more, if they show that there were several hosts.
    is_known = machine.nccl and machine.nccl.spans_hosts
    if not is_known and any(job.nccl_transport == "Socket" and len(job.hosts) > 1 for job in jobs):
        yield Finding(
            id="slow-link",
            message="NCCL uses sockets between these hosts: its log says `Using network Socket`.",
            fix="If they have RDMA ports, install libibverbs and unset NCCL_IB_DISABLE.",
        )
    if not jobs or any(len(job.hosts) > 1 for job in jobs):
        return
    names = [*dict.fromkeys(job.hosts[0] for job in jobs)]
    if len(names) > 1:
        shown = listed([*names[:_MAX_NAMES], "others"] if len(names) > _MAX_NAMES else names)
        yield Finding(
            id="network-not-tested",
            message=f"The network was never tested: this log holds {len(jobs)} separate jobs, on "
            f"{shown}, each with its own rank 0.",
            fix="Build the tests with `make MPI=1`, against the MPI that starts them.",
        )
    elif machine.link_bytes_per_second:
        yield Finding(
            id="network-not-tested",
            message=f"The network was never tested: every rank was on {names[0]}, so --link says "
            "nothing about these figures.",
            fix="Run on two hosts or more.",
        )


def cluster_findings(result: Result) -> list[Finding]:
    """Returns every finding of this module."""
    machine = environment_of(result)
    return [
        *host_faults(machine),
        *_slow_emulated_link(result, machine),
        *_logged_jobs(result, machine),
    ]
