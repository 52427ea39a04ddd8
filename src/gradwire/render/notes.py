"""Writes the notes that go under any benchmark's table."""

from collections.abc import Iterator

from rich.text import Text

from gradwire.results.environment import environment_of
from gradwire.results.ranking import Ranking, name_of
from gradwire.results.schema import LOCAL, Result
from gradwire.results.settings import measures_bandwidth
from gradwire.units import format_seconds, format_size


def _first_calls(found: list[Ranking]) -> Iterator[str]:
    """Yields the time of each backend's first call, if there is one size and the list is short."""
    firsts = [
        f"{entry.name} {format_seconds(entry.measurement.first_call_seconds)}"
        for ranking in found
        for entry in ranking.entries
        if entry.measurement.first_call_seconds
    ]
    if firsts and len(found) == 1 and len(firsts) <= 12:
        yield f"First call, not counted above: {', '.join(firsts)}."


def _link_notes(result: Result, found: list[Ranking]) -> Iterator[str]:
    """Yields a note if `--link` is needed and was not given, or was given and not needed."""
    machine = environment_of(result)
    lacks_limit = found and not found[0].limit and measures_bandwidth(result.measurements[0])
    if len(machine.hosts) > 1 and lacks_limit:
        yield (
            "No hardware limit is shown: it is measured with sockets, and GPUs or RDMA can be "
            "faster. Give the link's rate with --link."
        )
    if machine.ranks and len(machine.hosts) == 1 and machine.link_bytes_per_second:
        yield "All ranks were on one host, so --link was not used."


def _warnings(result: Result, found: list[Ranking]) -> Iterator[str]:
    """Yields what was skipped or failed, and the reasons to distrust the figures."""
    if any(ranking.beats_limit(entry) for ranking in found for entry in ranking.entries):
        yield "! Faster than the measured limit, so this time or the limit was measured wrongly."
    for each in result.measurements:
        # TensorFlow's local row is skipped together with tf-grpc, whose note gives the reason.
        if each.status == "skipped" and each.backend != LOCAL:
            yield f"Skipped {each.backend}: {each.reason}."
        elif each.status == "failed":
            yield f"FAILED {name_of(each)} at {format_size(each.bytes)}: {each.reason}."
    if result.environment.get("profiled"):
        yield "This run was profiled, which slows the ranks. Do not quote or compare its figures."
    if not result.complete:
        yield "The run did not finish; these are the rounds that it completed."


def notes(result: Result, found: list[Ranking]) -> list[Text]:
    """Returns the notes for the table of the rankings `found`, each of them once."""
    own = [*_first_calls(found), *_link_notes(result, found), *_warnings(result, found)]
    return [*map(Text, dict.fromkeys(result.workload.get("notes", []) + own))]
