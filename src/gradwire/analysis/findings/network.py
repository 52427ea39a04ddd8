"""Findings about links, from sums, transfers and predictions."""

from collections.abc import Iterator

from gradwire.analysis.sections import Section
from gradwire.analysis.standings import standings
from gradwire.analysis.statistics import clearly_faster, scaled
from gradwire.results.facts import environment_of
from gradwire.results.schema import Measurement, Result
from gradwire.units import counted, format_rate, format_seconds, format_size, times

# Below this size latency counts for more than a link's rate.
_LARGE = 4 * 2**20
_SLOW = 0.7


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


def of_bandwidth(section: Section) -> Iterator[str]:
    for standing in standings(section.timed)[-1:]:
        limit, rivals = standing.limit, standing.rivals
        if not (limit and rivals and limit.measurement.hosts > 1 and standing.bytes >= _LARGE):
            continue
        best = rivals[0]
        if clearly_faster(scaled(limit.seconds, 2), best.seconds):
            yield (
                f"Even {best.name} takes {format_seconds(best.seconds.median)} for "
                f"{format_size(standing.bytes)}, where the link explains "
                f"{format_seconds(limit.seconds.median)}; the other "
                f"{format_seconds(best.seconds.median - limit.seconds.median)} is unexplained. "
                "`gradwire doctor` tests each link."
            )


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
