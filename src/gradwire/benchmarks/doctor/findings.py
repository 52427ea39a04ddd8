"""What is wrong with a cluster, from a result alone. Each fault names its fix."""

from collections.abc import Iterator
from statistics import median_high

from gradwire.comm.algorithms.traffic import ports_in_use
from gradwire.results.environment import Environment, environment_of
from gradwire.results.schema import Measurement, Result
from gradwire.system.network import is_loopback
from gradwire.units import format_rate, ranks_text

# A link is slow if its best sample is below this share of what it should deliver.
_SLOW = 0.7
# A few sockets cannot be expected to fill a link faster than this, in bytes a second.
_FASTEST_SOCKET = 10e9 / 8
_MOST_LINKS = 8
_LINK_FIX = "check its cable, its port's speed (ethtool), its MTU, and what else is using it"


def _versions(machine: Environment) -> Iterator[str]:
    for package in dict.fromkeys(name for facts in machine.ranks for name in facts.versions):
        users: dict[str, list[int]] = {}
        for facts in machine.ranks:
            users.setdefault(facts.versions.get(package, "none"), []).append(facts.rank)
        if len(users) > 1:
            sides = "; ".join(f"{version} on {ranks_text(who)}" for version, who in users.items())
            yield f"The versions of {package} differ: {sides}. Install the same one everywhere."


def _addresses(machine: Environment) -> Iterator[str]:
    fix = "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME there to"
    for facts in machine.ranks if len(machine.hosts) > 1 else ():
        name, resolved = machine.name_of_host(facts.host), facts.name_resolves_to
        if is_loopback(facts.address):
            yield (
                f"{name} offers the loopback address {facts.address}, which no other host can "
                f"reach. {fix} an interface that leads to the others."
            )
        elif resolved and is_loopback(resolved) and not facts.interface_named:
            yield (
                f"The name of {name} resolves to the loopback address {resolved}, which torch "
                f"would offer to other hosts. {fix} {facts.interface}, or correct /etc/hosts."
            )


def _transports(machine: Environment) -> Iterator[str]:
    for facts in machine.ranks:
        if facts.rdma_ports and "NET/Socket" in facts.nccl_transport:
            yield (
                f"NCCL uses sockets on {machine.name_of_host(facts.host)}, although RDMA port "
                f"{facts.rdma_ports[0]} is active. Install libibverbs, and unset NCCL_IB_DISABLE."
            )


def _expected_rate(machine: Environment) -> float:
    """Returns what one pair of ranks should reach by `--link`, or 0 without it.

    A GPU uses all the ports next to it, and a socket uses one port.
    """
    link = machine.link_bytes_per_second or 0
    if any(facts.gpu for facts in machine.ranks):
        return link * ports_in_use(machine.link_ports, 1)
    return min(link / machine.link_ports, _FASTEST_SOCKET)


def _refusals(rows: list[Measurement]) -> Iterator[str]:
    broken = [row for row in rows if row.status == "failed"]
    for row in broken[:_MOST_LINKS]:
        yield (
            f"{row.settings['from']} cannot reach {row.settings['to']} ({row.reason}). Check the "
            "firewall and the routes, or name another interface in GLOO_SOCKET_IFNAME."
        )
    if len(broken) > _MOST_LINKS:
        yield f"{len(broken) - _MOST_LINKS} more links are broken; --out lists them all."


def _best_rate(row: Measurement) -> float | None:
    """A busy machine slows some of a link's samples, but a fault slows all."""
    times = [time for rounds in row.samples for turn in rounds for time in turn]
    best = min(times, default=row.seconds and row.seconds.median)
    return row.bytes / best if best and row.status == "ok" else None


def _links(rows: list[Measurement], machine: Environment) -> Iterator[str]:
    rates = {
        (row.settings["from"], row.settings["to"]): rate
        for row in rows
        if row.benchmark == "bandwidth" and (rate := _best_rate(row))
    }
    if not rates:
        return
    expected = _expected_rate(machine)
    # One slow host spoils many links, but not the best link of any other host.
    bests: dict[str, float] = {}
    for (sender, _), rate in rates.items():
        bests[sender] = max(rate, bests.get(sender, 0))
    hosts, typical = [*bests], median_high(bests.values())
    normal = max(expected, typical)
    against = f"against {format_rate(normal)} {'expected' if expected > typical else 'elsewhere'}"
    slow = {pair: rate for pair, rate in rates.items() if rate < _SLOW * normal}
    if len(slow) == len(rates):
        yield (
            f"Every link is slow: at most {format_rate(max(slow.values()))}, {against}. "
            "Check that the interfaces above are the fast ones, and the switch between them."
        )
        return
    explained: set[tuple[str, str]] = set()
    # With two hosts, either could be the cause.
    for host in hosts if len(rates) > 2 else ():
        sides = [{pair for pair in rates if pair[end] == host} for end in (0, 1)]
        out, into = (bool(side) and side <= slow.keys() for side in sides)
        if own := (sides[0] if out else set()) | (sides[1] if into else set()):
            explained |= own
            way = "to and from" if out and into else "to" if out else "from"
            best = format_rate(max(slow[pair] for pair in own))
            yield f"{host} has a slow link: {best} {way} every other host, {against}; {_LINK_FIX}."
    unexplained = sorted(slow.keys() - explained, key=slow.__getitem__)
    for a, b in unexplained[:_MOST_LINKS]:
        speed = format_rate(slow[a, b])
        yield f"The link from {a} to {b} is slow: {speed}, {against}; {_LINK_FIX}."
    if len(unexplained) > _MOST_LINKS:
        yield f"{len(unexplained) - _MOST_LINKS} more links are slow; --out writes every rate."


def faults(result: Result) -> list[str]:
    machine = environment_of(result)
    links = [row for row in result.measurements if {"from", "to"} <= row.settings.keys()]
    found = (
        _versions(machine),
        _addresses(machine),
        _transports(machine),
        _refusals(links),
        _links(links, machine),
    )
    return list(dict.fromkeys(fault for each in found for fault in each))
