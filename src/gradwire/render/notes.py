"""The notes under any benchmark's table."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.results.environment import environment_of
from gradwire.results.ranking import Ranking, name_of
from gradwire.results.schema import LOCAL, Result
from gradwire.results.settings import measures_bandwidth
from gradwire.units import format_seconds, format_size


def _first_calls(found: list[Ranking]) -> Iterator[str]:
    firsts = [
        f"{entry.name} {format_seconds(entry.measurement.first_call_seconds)}"
        for ranking in found
        for entry in ranking.entries
        if entry.measurement.first_call_seconds
    ]
    if firsts and len(found) == 1 and len(firsts) <= 12:
        yield f"First call, not counted above: {', '.join(firsts)}."


def _placement(result: Result, found: list[Ranking]) -> Iterator[str]:
    machine = environment_of(result)
    ranks, hosts = machine.ranks, machine.hosts
    if (
        found
        and len(hosts) > 1
        and not found[0].limit
        and measures_bandwidth(result.measurements[0])
    ):
        yield "A socket is no limit for GPUs or RDMA; give the link's rate with --link."
    if ranks and len(hosts) == 1 and machine.link_bytes_per_second:
        yield "All ranks were on one host, so --link was not used."


def _doubts(result: Result, found: list[Ranking]) -> Iterator[str]:
    if any(ranking.beats_limit(entry) for ranking in found for entry in ranking.entries):
        yield "! Faster than the measured limit, so one of the two figures is off."
    for each in result.measurements:
        if each.status == "skipped":
            # TensorFlow's local row goes with tf-grpc, which says why.
            yield from [f"Skipped {each.backend}: {each.reason}."] * (each.backend != LOCAL)
        elif each.status == "failed":
            yield f"FAILED {name_of(each)} at {format_size(each.bytes)}: {each.reason}."
    if result.environment.get("profiled"):
        yield "This run was profiled, which slows the ranks. Do not quote or compare its figures."
    if not result.complete:
        yield "The run did not finish; these are the rounds that it completed."


def notes(result: Result, found: list[Ranking]) -> list[Text]:
    said = [
        *result.workload.get("notes", []),
        *_first_calls(found),
        *_placement(result, found),
        *_doubts(result, found),
    ]
    return [*map(Text, dict.fromkeys(said))]
