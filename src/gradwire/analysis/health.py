"""What is wrong with a cluster, from the doctor's result alone. Each fault names its fix."""

from collections.abc import Iterator
from statistics import median_high
from typing import Any

from gradwire.results.schema import Result
from gradwire.system.network import is_loopback
from gradwire.units import format_rate, ranks_text

# A link is slow if its best sample is below this share of what it should deliver.
_SLOW = 0.7
# A few sockets cannot be expected to fill a link faster than this, in bytes a second.
_FASTEST_SOCKET = 10e9 / 8
_MOST_LINKS = 8
_LINK_FIX = "check its cable, its port's speed (ethtool), its MTU, and what else is using it"

Facts = dict[str, Any]


def _versions(ranks: list[Facts]) -> Iterator[str]:
    for package in dict.fromkeys(name for facts in ranks for name in facts["versions"]):
        users: dict[str, list[int]] = {}
        for facts in ranks:
            users.setdefault(facts["versions"].get(package, "none"), []).append(facts["rank"])
        if len(users) > 1:
            sides = "; ".join(f"{version} on {ranks_text(who)}" for version, who in users.items())
            yield f"The versions of {package} differ: {sides}. Install the same one everywhere."


def _addresses(names: list[str], ranks: list[Facts]) -> Iterator[str]:
    fix = "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME there to"
    for facts in ranks if len(names) > 1 else ():
        name, resolved = names[facts["host"]], facts["name_resolves_to"]
        if is_loopback(facts["address"]):
            yield (
                f"{name} offers the loopback address {facts['address']}, which no other host can "
                f"reach. {fix} an interface that leads to the others."
            )
        elif resolved and is_loopback(resolved) and not facts["interface_named"]:
            yield (
                f"The name of {name} resolves to the loopback address {resolved}, "
                f"which torch would offer to other hosts. {fix} {facts['interface']}, or correct "
                "/etc/hosts."
            )


def _transports(names: list[str], ranks: list[Facts]) -> Iterator[str]:
    for facts in ranks:
        if facts["rdma_ports"] and "NET/Socket" in facts.get("nccl_transport", ""):
            yield (
                f"NCCL uses sockets on {names[facts['host']]}, although RDMA port "
                f"{facts['rdma_ports'][0]} is active. Install libibverbs, and unset "
                "NCCL_IB_DISABLE."
            )


def _expected_rate(result: Result) -> float:
    """What one pair of ranks should reach by `--link`; 0 without it. A pair uses one port."""
    environment = result.environment
    port: float = (environment.get("link_bytes_per_second") or 0) / environment.get("link_ports", 1)
    return port if environment["ranks"][0]["gpu"] else min(port, _FASTEST_SOCKET)


def _refusals(result: Result) -> Iterator[str]:
    broken = [row for row in result.measurements if row.status == "failed"]
    for row in broken[:_MOST_LINKS]:
        yield (
            f"{row.settings['from']} cannot reach {row.settings['to']} ({row.reason}). Check the "
            "firewall and the routes, or name another interface in GLOO_SOCKET_IFNAME."
        )
    if len(broken) > _MOST_LINKS:
        yield f"{len(broken) - _MOST_LINKS} more links are broken; --out lists them all."


def _links(result: Result) -> Iterator[str]:
    # The best sample, as a busy machine slows some of a link's samples but a fault slows all.
    rates = {
        (row.settings["from"], row.settings["to"]): row.bytes / min(map(min, row.samples[0]))
        for row in result.measurements
        if row.benchmark == "bandwidth"
    }
    if not rates:
        return
    expected = _expected_rate(result)
    # One slow host spoils many links, but not the best link of any other host.
    hosts = result.environment["hosts"]
    typical = median_high(max(rates[a, b] for b in hosts if b != a) for a in hosts)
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
        out, into = (side <= slow.keys() for side in sides)
        if own := (sides[0] if out else set()) | (sides[1] if into else set()):
            explained |= own
            way = "to and from" if out and into else "to" if out else "from"
            best = format_rate(max(slow[pair] for pair in own))
            yield f"{host} has a slow link: {best} {way} every other host, {against}; {_LINK_FIX}."
    unexplained = sorted(slow.keys() - explained, key=slow.__getitem__)
    for a, b in unexplained[:_MOST_LINKS]:
        rate = format_rate(slow[a, b])
        yield f"The link from {a} to {b} is slow: {rate}, {against}; {_LINK_FIX}."
    if len(unexplained) > _MOST_LINKS:
        yield f"{len(unexplained) - _MOST_LINKS} more links are slow; --out writes every rate."


def faults(result: Result) -> list[str]:
    names, ranks = result.environment["hosts"], result.environment["ranks"]
    found = (
        _versions(ranks),
        _addresses(names, ranks),
        _transports(names, ranks),
        _refusals(result),
        _links(result),
    )
    return list(dict.fromkeys(fault for each in found for fault in each))
