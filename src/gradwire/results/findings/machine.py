"""Finds what about the machine may have distorted the figures: too few cores, and noise."""

from collections.abc import Iterator
from statistics import median, quantiles

from gradwire.results.environment import Environment, RankFacts, cores_of, environment_of
from gradwire.results.schema import Finding, Result
from gradwire.results.statistics import round_medians
from gradwire.results.throughput import is_compared_by_mean
from gradwire.units import counted

# A machine is noisy if the upper quartile of a case's rounds is this many times the lower.
_NOISY = 1.25
_FEWEST_ROUNDS = 6


def _ranks_by_machine(machine: Environment) -> list[list[RankFacts]]:
    """Groups the ranks that compete for the same cores. All emulated hosts are one machine."""
    found: dict[int, list[RankFacts]] = {}
    for facts in machine.ranks:
        if facts.affinity:
            found.setdefault(0 if machine.emulated else facts.host, []).append(facts)
    return [*found.values()]


def _lack_cores(ranks: list[RankFacts]) -> bool:
    return sum(facts.threads for facts in ranks) > cores_of(ranks)


def is_crowded(machine: Environment) -> bool:
    """Returns whether the ranks of any machine have more threads than it has cores for them."""
    return any(map(_lack_cores, _ranks_by_machine(machine)))


def _too_few_cores(ranks: list[RankFacts], where: str) -> Finding:
    cores, threads = cores_of(ranks), sum(facts.threads for facts in ranks)
    room = (
        f"a CPU quota of {cores:g}" if cores == ranks[0].cpu_quota else counted(int(cores), "core")
    )
    if len(ranks) <= cores:
        fix = f"Use --threads {int(cores // len(ranks))}"
    else:
        fix = f"Use at most {counted(max(1, int(cores)), 'rank')} there, or more cores"
    return Finding(
        id="too-few-cores",
        message=f"Too few cores{where}: {counted(len(ranks), 'rank')} with "
        f"{counted(threads, 'thread')} in all share {room}, so they take turns, which adds to the "
        "times for compute and waiting.",
        fix=f"{fix}.",
    )


def _core_findings(result: Result) -> Iterator[Finding]:
    """Yields the first machine with too few cores, and mpirun's binding of ranks to one core."""
    machine = environment_of(result)
    machines = _ranks_by_machine(machine)
    if ranks := next(filter(_lack_cores, machines), None):
        host = machine.name_of_host(ranks[0].host)
        yield _too_few_cores(ranks, f" on {host}" if len(machines) > 1 else "")
    for ranks in machines if machine.launcher == "mpirun" else ():
        cores = ranks[0].machine_cores
        if {len(facts.affinity) for facts in ranks} == {1} and cores > cores_of(ranks):
            yield Finding(
                id="bound-to-one-core",
                message=f"mpirun bound each rank to one core of the machine's {cores}. That slows "
                "the compute, not the communication.",
                fix="Start it with `--bind-to none`.",
            )
            break


def _noise_findings(result: Result) -> Iterator[Finding]:
    """Yields a finding if the rounds of a typical case differ widely."""
    spreads = []
    for row in result.measurements:
        # The user's own steps may differ because their batches do.
        if is_compared_by_mean(row):
            continue
        if row.status == "ok" and len(rounds := round_medians(row.samples)) >= _FEWEST_ROUNDS:
            low, _, high = quantiles(rounds, n=4, method="inclusive")
            spreads.append(high / low)
    if spreads and (spread := median(spreads)) > _NOISY:
        yield Finding(
            id="noisy-machine",
            severity="info",
            message=f"The machine is noisy: a typical case's slower rounds took {spread - 1:.0%} "
            "longer than its faster ones, so small differences mean nothing.",
            fix="Stop other work, or raise --budget.",
        )


def machine_findings(result: Result) -> list[Finding]:
    """Returns what about the machine may have distorted the figures."""
    return [*_core_findings(result), *_noise_findings(result)]
