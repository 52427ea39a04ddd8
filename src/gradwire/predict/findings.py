"""Draws conclusions from predictions: where one host is faster than many, and what to choose."""

import math
from collections.abc import Iterator

from gradwire.render.tables import percent
from gradwire.results.schema import Finding, Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.training.strategies.registry import is_lossy, strategy_of
from gradwire.units import counted, format_rate, format_seconds, format_size, times

# A simpler strategy is preferred unless another is faster by more than predictions often err.
_LEAST_GAIN = 0.1


def _throughput(row: Measurement) -> float:
    # A row has no time if there is neither compute nor any communication.
    return row.ranks / row.seconds.median if row.seconds else math.inf


def _fits(row: Measurement) -> bool:
    return bool(row.prediction and row.prediction.fits is not False)


def _one_host_faster(section: Section) -> Iterator[Finding]:
    """Yields a finding for the fewest hosts on which even the best strategy loses to one host."""
    steps = [row for row in section.timed if row.benchmark == "train" and row.hosts > 1]
    # One host is no choice for a model that fits only on several.
    alone = [row for row in section.result.measurements if row.hosts == 1]
    if not any(map(_fits, alone)) and not all(map(_fits, section.timed)):
        return
    steps = [row for row in steps if _fits(row) and strategy_of(row).traffic != "low rank"]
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


def _simplest_of_the_fastest(rows: list[Measurement]) -> Measurement:
    """Returns the row that changes the job least, of those about as fast as the fastest."""

    def change(row: Measurement) -> tuple[bool, bool, bool, float]:
        settings, is_ours = settings_of(row), strategy_of(row).kind == "ours"
        return is_lossy(row), settings.strategy != "ddp", is_ours, -_throughput(row)

    # PowerSGD is shown as a peer. Much of its cost is compute, which is not predicted.
    rows = [row for row in rows if strategy_of(row).traffic != "low rank"] or rows
    best = max(map(_throughput, rows))
    return min((row for row in rows if _throughput(row) * (1 + _LEAST_GAIN) >= best), key=change)


def _for_efficiency(row: Measurement) -> str:
    """Returns a sentence on what the row needs for 90% efficiency."""
    prediction = row.prediction
    assert prediction
    if not row.seconds:
        return "Give the compute, or more hosts, to see what its speed would be."
    if row.benchmark != "train":
        needed = format_seconds(prediction.needed_compute_seconds or 0)
        return f"For 90% efficiency, a micro-batch needs {needed} of compute."
    if prediction.needed_accumulate is None:
        return (
            "No accumulation gives it 90% efficiency; that takes larger micro-batches or a faster "
            "link."
        )
    if prediction.needed_accumulate == 1:
        return "It needs no accumulation for 90% efficiency."
    return (
        f"For 90% efficiency, accumulate {prediction.needed_accumulate:,} micro-batches of this "
        "size in a step."
    )


def _recommendation(section: Section) -> Iterator[Finding]:
    """Yields the plan to choose on the most hosts that were asked for."""
    hosts = max(row.hosts for row in section.result.measurements)
    rows = [row for row in section.result.measurements if row.hosts == hosts and row.prediction]
    # An earlier release did not work out what the recommendation needs.
    if not rows or (
        rows[0].benchmark == "train"
        and rows[0].prediction
        and rows[0].prediction.needed_accumulate == 0
    ):
        return
    if not (fitting := [*filter(_fits, rows)]):
        least = min(row.prediction.state_bytes for row in rows if row.prediction)
        yield Finding(
            id="does-not-fit",
            message=f"No plan fits on {counted(hosts, 'host')}: the smallest has "
            f"{format_size(least)} of state on each rank.",
            fix="Use more ranks with fsdp, or add tensor or pipeline parallelism.",
        )
        return
    best = _simplest_of_the_fastest(fitting)
    settings, prediction = settings_of(best), best.prediction
    assert prediction
    wire = f" with {settings.wire_dtype} on the wire" * bool(settings.wire_dtype)
    wire += ", which is lossy" * is_lossy(best)
    outcome = "Nothing crosses a link"
    if best.seconds and prediction.alone_seconds:
        efficiency = percent(prediction.alone_seconds / best.seconds.median)
        outcome = f"A step takes {format_seconds(best.seconds.median)}, at {efficiency} efficiency"
    elif best.seconds:
        outcome = f"A step has {format_seconds(best.seconds.median)} of transfer"
    yield Finding(
        id="recommendation",
        severity="info",
        message=f"Recommendation: on {counted(hosts, 'host')}, use {settings.strategy}{wire}. "
        f"{outcome}, with {format_size(prediction.state_bytes)} of state on each rank.",
        fix=_for_efficiency(best)
        + " Give --memory to rule out the plans that do not fit." * (prediction.fits is None),
    )


def prediction_findings(section: Section) -> Iterator[Finding]:
    """Yields any reason to stay on one host, and last of all one recommendation."""
    yield from _one_host_faster(section)
    yield from _recommendation(section)
