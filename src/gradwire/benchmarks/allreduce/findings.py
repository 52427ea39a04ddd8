"""Findings about links, from sums, transfers and predictions."""

from collections.abc import Iterator

from gradwire.comm.algorithms.spec import Algorithm, parse_spec
from gradwire.comm.algorithms.traffic import algorithm_crossing, bus_factor
from gradwire.errors import UsageError
from gradwire.results.environment import Environment, environment_of
from gradwire.results.machine_findings import is_crowded
from gradwire.results.ranking import Entry, rankings
from gradwire.results.schema import Measurement, Result
from gradwire.results.sections import Section
from gradwire.results.statistics import clearly_faster, scaled
from gradwire.units import DTYPE_BYTES, counted, format_rate, format_seconds, format_size, times

# Below this size latency counts for more than a link's rate.
_LARGE = 4 * 2**20
_SLOW = 0.7
# An algorithm is blamed if it sends this many times the bytes that it has to. Headers add less.
_WASTEFUL = 1.15
# How many times the link's own time is worth a finding: with such an algorithm, and without.
_FAR_IF_WASTEFUL, _FAR = 1.5, 2


def of_emulation(result: Result) -> Iterator[str]:
    machine = environment_of(result)
    rates = machine.emulated.link_bytes_per_second if machine.emulated else []
    # The doctor has measured the links, and says this better.
    examined = any(row.benchmark == "bandwidth" for row in result.measurements)
    if rates and min(rates) < _SLOW * max(rates) and not examined:
        yield (
            f"{machine.name_of_host(rates.index(min(rates)))} has a slow link: "
            f"{format_rate(min(rates))}, against {format_rate(max(rates))} elsewhere. Every "
            "all-reduce goes at its pace, so give it a faster --link."
        )


def _algorithm_of(row: Measurement) -> Algorithm | None:
    """Returns the algorithm that reduced the row's bytes, if it was the same for all of them."""
    try:
        spec = parse_spec(row.settings.get("algorithm", "native"), row.ranks)
    except UsageError:  # one that a later release knows
        return None
    if spec.limits and "model" in row.settings:
        return None
    picked = spec.pick(row.bytes // DTYPE_BYTES.get(row.settings.get("dtype", ""), 4))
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
    if crossing is None and row.link_bytes and not row.settings.get("wire_dtype"):
        crossing = row.link_bytes / row.hosts / row.bytes  # as emulated hosts counted them
    return crossing / bus_factor(row.hosts) if crossing else 1


def _why_slower(best: Entry, limit: Entry, excess: float, crowded: bool) -> str:
    """Returns the finding for a backend that takes far longer than the link needs."""
    seconds, least = best.seconds.median, limit.seconds.median
    takes = f"{best.name} takes {format_seconds(seconds)} for {format_size(best.measurement.bytes)}"
    if excess < _WASTEFUL:
        return (
            f"Even {takes}, where the link explains {format_seconds(least)}; the other "
            f"{format_seconds(seconds - least)} is unexplained. `gradwire doctor` tests each link."
        )
    explained = min(least * excess, seconds)
    said = (
        f"{takes}, where the link needs only {format_seconds(least)}. Its algorithm sends "
        f"{excess:.3g} times the bytes that have to cross the link, which explains "
        f"{format_seconds(explained)}. Use one that sums inside each host first: --algorithm "
        "native/ring, or the gradwire backend's own."
    )
    # Ranks that take turns at the cores are slow on any link, and another finding says so.
    if not crowded and clearly_faster(scaled(limit.seconds, _FAR * excess), best.seconds):
        said += (
            f" The other {format_seconds(seconds - explained)} is unexplained. `gradwire doctor` "
            "tests each link."
        )
    return said


def of_bandwidth(section: Section) -> Iterator[str]:
    """Says why the fastest backend is far from the link's limit at the largest size, if it is."""
    for ranking in rankings(section.timed)[-1:]:
        limit, rivals = ranking.limit, ranking.rivals
        if not (limit and rivals and limit.measurement.hosts > 1 and ranking.bytes >= _LARGE):
            continue
        best = rivals[0]
        excess = _excess_bytes(best.measurement, section.result)
        far = _FAR if excess < _WASTEFUL else _FAR_IF_WASTEFUL
        if clearly_faster(scaled(limit.seconds, far), best.seconds):
            yield _why_slower(best, limit, excess, is_crowded(environment_of(section.result)))


def _throughput(row: Measurement) -> float:
    assert row.seconds
    return row.ranks / row.seconds.median


def of_prediction(section: Section) -> Iterator[str]:
    """Of the best strategy on the fewest hosts that lose to one."""
    steps = [row for row in section.timed if row.benchmark == "train" and row.hosts > 1]
    for hosts in sorted({row.hosts for row in steps}):
        best = max((row for row in steps if row.hosts == hosts), key=_throughput)
        link, told = best.settings.get("link_bytes_per_second"), best.prediction
        if not (best.seconds and told and told.alone_seconds and link):
            continue
        if (needed := told.break_even_bytes_per_second) and needed <= link:
            continue
        cure = f"would win from a link of {format_rate(needed)}" if needed else "win on no link"
        yield (
            f"One host is faster than {hosts}. Even with {best.settings['strategy']}, a step has "
            f"{format_seconds(best.exchange_seconds or 0)} of transfer at {format_rate(link)}, and "
            f"takes {times(best.seconds.median / told.alone_seconds)} as long as its "
            f"{format_seconds(told.alone_seconds)} of compute. {counted(hosts, 'host')} {cure}, "
            "or with more compute in a step."
        )
        return
