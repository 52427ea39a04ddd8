"""Finds the predictions in which more hosts would be slower than one."""

from collections.abc import Iterator

from gradwire.results.schema import Finding, Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.units import counted, format_rate, format_seconds, times


def _throughput(row: Measurement) -> float:
    assert row.seconds
    return row.ranks / row.seconds.median


def prediction_findings(section: Section) -> Iterator[Finding]:
    """Of the best strategy on the fewest hosts that lose to one."""
    steps = [row for row in section.timed if row.benchmark == "train" and row.hosts > 1]
    for hosts in sorted({row.hosts for row in steps}):
        best = max((row for row in steps if row.hosts == hosts), key=_throughput)
        link, told = settings_of(best).link_bytes_per_second, best.prediction
        if not (best.seconds and told and told.alone_seconds and link):
            continue
        if (needed := told.break_even_bytes_per_second) and needed <= link:
            continue
        cure = f"would win from a link of {format_rate(needed)}" if needed else "win on no link"
        yield Finding(
            id="one-host-faster",
            message=f"One host is faster than {hosts}. Even with {settings_of(best).strategy}, a "
            f"step has {format_seconds(best.exchange_seconds or 0)} of transfer at "
            f"{format_rate(link)}, and takes {times(best.seconds.median / told.alone_seconds)} as "
            f"long as its {format_seconds(told.alone_seconds)} of compute.",
            fix=f"{counted(hosts, 'host')} {cure}, or with more compute in a step.",
        )
        return
