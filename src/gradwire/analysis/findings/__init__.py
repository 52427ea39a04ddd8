"""What a result says is wrong, in plain sentences, each with its evidence and what to change."""

from collections.abc import Callable, Iterator

from gradwire.analysis.findings import machine, network, steps
from gradwire.analysis.findings.logs import of_imported, of_jobs
from gradwire.analysis.health import faults
from gradwire.analysis.sections import Section, sections
from gradwire.results.schema import Result

_BY_KIND: dict[str, Callable[[Section], Iterator[str]]] = {
    "train": steps.of_training,
    "tuning": steps.of_tuning,
    "allreduce": network.of_bandwidth,
    "transfer": network.of_bandwidth,
    "prediction": network.of_prediction,
    "imported": of_imported,
}


def findings(result: Result) -> list[str]:
    """Faults first, then where the time goes, then what may have distorted the figures."""
    found = [*faults(result), *network.of_emulation(result), *of_jobs(result)]
    for section in sections(result):
        if section.kind in _BY_KIND and section.timed:
            found += _BY_KIND[section.kind](section)
    return [*dict.fromkeys([*found, *machine.of_cores(result), *machine.of_noise(result)])]
