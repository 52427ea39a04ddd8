"""Finds the links that are broken or slow, from the doctor's measurements."""

from collections.abc import Iterator
from functools import partial
from statistics import median_high

from gradwire.comm.algorithms.traffic import ports_in_use
from gradwire.results.environment import Environment, environment_of
from gradwire.results.findings.cluster import SLOW_LINK, host_faults
from gradwire.results.schema import Finding, Measurement, Result
from gradwire.results.sections import Section, sections
from gradwire.results.settings import settings_of
from gradwire.results.throughput import step_times
from gradwire.units import format_rate

# A few sockets cannot be expected to fill a link faster than this, in bytes a second.
_FASTEST_SOCKET = 10e9 / 8
_MOST_LINKS = 8
_LINK_FIX = "Check its cable, its port's speed (ethtool), its MTU, and what else is using it."


def _expected_rate(machine: Environment) -> float:
    """Returns what one pair of ranks should reach by `--link`, or 0 without it.

    A GPU uses all the ports next to it, and a socket uses one port.
    """
    link = machine.link_bytes_per_second or 0
    if any(facts.gpu for facts in machine.ranks):
        return link * ports_in_use(machine.link_ports, 1)
    return min(link / machine.link_ports, _FASTEST_SOCKET)


def _broken_links(rows: list[Measurement]) -> Iterator[Finding]:
    """Yields a finding for each of the first links over which no connection could be made."""
    unreachable = partial(Finding, id="unreachable-host", severity="error")
    broken = [row for row in rows if row.status == "failed"]
    for row in broken[:_MOST_LINKS]:
        settings = settings_of(row)
        yield unreachable(
            message=f"{settings.from_host} cannot reach {settings.to_host} ({row.reason}).",
            fix="Check the firewall and the routes, or name another interface in "
            "GLOO_SOCKET_IFNAME.",
        )
    if len(broken) > _MOST_LINKS:
        message = f"{len(broken) - _MOST_LINKS} more links are broken."
        yield unreachable(message=message, fix="--out lists them all.")


def _slow_link(message: str, fix: str = _LINK_FIX) -> Finding:
    return Finding(id="slow-link", message=message, fix=fix)


def _best_rate(row: Measurement) -> float | None:
    """Returns a link's best rate, since a busy machine slows some samples but a fault slows all."""
    best = min(step_times(row), default=row.seconds and row.seconds.median)
    return row.bytes / best if best and row.status == "ok" else None


def _slow_links(rows: list[Measurement], machine: Environment) -> Iterator[Finding]:
    """Yields the slow links, or the host that they have in common."""
    rates = {
        (settings_of(row).from_host, settings_of(row).to_host): rate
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
    slow = {pair: rate for pair, rate in rates.items() if rate < SLOW_LINK * normal}
    if len(slow) == len(rates):
        yield _slow_link(
            f"Every link is slow: at most {format_rate(max(slow.values()))}, {against}.",
            "Check that the interfaces above are the fast ones, and the switch between them.",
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
            yield _slow_link(f"{host} has a slow link: {best} {way} every other host, {against}.")
    unexplained = sorted(slow.keys() - explained, key=slow.__getitem__)
    for a, b in unexplained[:_MOST_LINKS]:
        speed = format_rate(slow[a, b])
        yield _slow_link(f"The link from {a} to {b} is slow: {speed}, {against}.")
    if len(unexplained) > _MOST_LINKS:
        yield _slow_link(
            f"{len(unexplained) - _MOST_LINKS} more links are slow.", "--out writes every rate."
        )


def link_findings(section: Section) -> list[Finding]:
    """Returns the links of a section that are broken, and those that are slow."""
    rows = section.result.measurements
    return [*_broken_links(rows), *_slow_links(rows, environment_of(section.result))]


def faults(result: Result) -> list[Finding]:
    """Returns everything that makes the doctor fail: faults of the hosts, and of their links."""
    links = [section for section in sections(result) if section.kind == "links"]
    return host_faults(environment_of(result)) + (link_findings(links[0]) if links else [])
