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
    """Yields a finding for the fewest hosts on which even the best strategy loses to one host."""
    steps = [row for row in section.timed if row.benchmark == "train" and row.hosts > 1]
    for hosts in sorted({row.hosts for row in steps}):
        best = max((row for row in steps if row.hosts == hosts), key=_throughput)
        link, prediction = settings_of(best).link_bytes_per_second, best.prediction
        if not (best.seconds and prediction and prediction.alone_seconds and link):
            continue
        if (needed := prediction.break_even_bytes_per_second) and needed <= link:
            continue
        slowdown = best.seconds.median / prediction.alone_seconds
        remedy = (
            f"on a link of at least {format_rate(needed)}, or "
            if needed
            else "on no link, but only "
        )
        yield Finding(
            id="one-host-faster",
            message=f"One host is faster than {hosts}. Even with {settings_of(best).strategy}, a "
            f"step has {format_seconds(best.exchange_seconds or 0)} of transfer at "
            f"{format_rate(link)}, and takes {times(slowdown)} as long "
            f"as its {format_seconds(prediction.alone_seconds)} of compute.",
            fix=f"{counted(hosts, 'host')} would be faster {remedy}with more compute in a step.",
        )
        return
