"""Explains why an all-reduce or a transfer takes far longer than its link needs."""

from collections.abc import Iterator

from gradwire.comm.algorithms.spec import Algorithm, parse_spec
from gradwire.comm.algorithms.traffic import algorithm_crossing, bus_factor
from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.errors import UsageError
from gradwire.results.comparison import compare
from gradwire.results.environment import Environment, environment_of
from gradwire.results.findings.machine import is_crowded
from gradwire.results.ranking import Entry, rankings
from gradwire.results.schema import Finding, Measurement, Result
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.units import DTYPE_BYTES, format_seconds, format_size

# Below this size latency counts for more than a link's rate.
_LARGE = 4 * 2**20
# An algorithm is blamed if it sends this many times the bytes that it has to. Headers add less.
_WASTEFUL = 1.15
# How many times the link's own time is worth a finding: with such an algorithm, and without.
_FAR_IF_WASTEFUL, _FAR = 1.5, 2


def _algorithm_of(row: Measurement) -> Algorithm | None:
    """Returns the algorithm that reduced the row's bytes, if it was the same for all of them."""
    if settings_of(row).wire_dtype in QUANTIZED_BITS:  # it has its own, on every backend
        return None
    try:
        spec = parse_spec((settings_of(row).algorithm or "native"), row.ranks)
    except UsageError:  # one that a later release knows
        return None
    if spec.limits and settings_of(row).model:
        return None
    picked = spec.pick(row.bytes // DTYPE_BYTES.get(settings_of(row).dtype, 4))
    return Algorithm("ring") if (picked.name, row.backend) == ("native", "gloo") else picked


def crossing_of_algorithm(row: Measurement, machine: Environment) -> float | None:
    """Returns how many tensors the row's algorithm sends over the busiest link, if known."""
    hosts = [facts.host for facts in machine.ranks][: row.ranks]
    algorithm = _algorithm_of(row)
    return algorithm_crossing(algorithm, hosts) if algorithm and len(hosts) == row.ranks else None


def _excess_bytes(row: Measurement, result: Result) -> float:
    """Returns what an all-reduce sends over a link, as a multiple of the least that would do."""
    if row.benchmark != "allreduce" or row.hosts < 2:
        return 1
    crossing = crossing_of_algorithm(row, environment_of(result))
    if crossing is None and row.link_bytes and not settings_of(row).wire_dtype:
        crossing = row.link_bytes / row.hosts / row.bytes  # as emulated hosts counted them
    return crossing / bus_factor(row.hosts) if crossing else 1


def _takes_longer(entry: Entry, limit: Entry, factor: float) -> bool:
    """Returns whether `entry` clearly takes more than `factor` times as long as the link needs."""
    return compare(entry.measurement, limit.measurement, threshold=factor - 1).verdict == "slower"


def _why_slower(best: Entry, limit: Entry, excess: float, crowded: bool) -> Finding:
    """Returns the finding for a backend that takes far longer than the link needs."""
    seconds, least = best.seconds.median, limit.seconds.median
    takes = f"{best.name} takes {format_seconds(seconds)} for {format_size(best.measurement.bytes)}"
    test_links = "`gradwire doctor` tests each link."
    if excess < _WASTEFUL:
        return Finding(
            id="unexplained-time",
            message=f"Even {takes}, of which the link explains {format_seconds(least)}; the other "
            f"{format_seconds(seconds - least)} is unexplained.",
            fix=test_links,
        )
    explained = min(least * excess, seconds)
    message = (
        f"{takes}, where the link needs only {format_seconds(least)}. Its algorithm sends "
        f"{excess:.3g} times the bytes that have to cross the link, which explains "
        f"{format_seconds(explained)}."
    )
    fix = (
        "Use one that sums inside each host first: --algorithm native/ring, or the gradwire "
        "backend's own."
    )
    # Ranks that share cores are slow on any link, and another finding says so.
    if not crowded and _takes_longer(best, limit, _FAR * excess):
        fix += f" The other {format_seconds(seconds - explained)} is unexplained. {test_links}"
    return Finding(id="wasteful-algorithm", message=message, fix=fix)


def bandwidth_findings(section: Section) -> Iterator[Finding]:
    """Says why the fastest backend is far from the link's limit at the largest size, if it is."""
    for ranking in rankings(section.timed)[-1:]:
        limit, competitors = ranking.limit, ranking.competitors
        if not (limit and competitors and limit.measurement.hosts > 1 and ranking.bytes >= _LARGE):
            continue
        best = competitors[0]
        excess = _excess_bytes(best.measurement, section.result)
        far = _FAR if excess < _WASTEFUL else _FAR_IF_WASTEFUL
        if _takes_longer(best, limit, far):
            yield _why_slower(best, limit, excess, is_crowded(environment_of(section.result)))
