"""What a result says is wrong, in plain sentences, each with its evidence and what to change."""

from collections.abc import Callable, Iterator

from gradwire.benchmarks.allreduce import findings as network
from gradwire.benchmarks.doctor.findings import faults
from gradwire.benchmarks.train import findings as steps
from gradwire.importers.findings import of_imported, of_jobs
from gradwire.results import machine_findings
from gradwire.results.schema import Result
from gradwire.results.sections import Section, sections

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
    return [
        *dict.fromkeys(
            [*found, *machine_findings.of_cores(result), *machine_findings.of_noise(result)]
        )
    ]
