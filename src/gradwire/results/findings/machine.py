"""Findings about the machine: too few cores, and noise."""

from collections.abc import Iterator
from statistics import median, quantiles

from gradwire.results.environment import Environment, RankFacts, cores_of, environment_of
from gradwire.results.schema import Finding, Result
from gradwire.results.statistics import round_medians
from gradwire.results.throughput import is_compared_by_mean
from gradwire.units import counted

# The upper quartile of a case's rounds over the lower.
_NOISY = 1.25
_FEWEST_ROUNDS = 6


def _machines(machine: Environment) -> list[list[RankFacts]]:
    """Ranks that compete for the same cores, as those of all emulated hosts do."""
    found: dict[int, list[RankFacts]] = {}
    for facts in machine.ranks:
        if facts.affinity:
            found.setdefault(0 if machine.emulated else facts.host, []).append(facts)
    return [*found.values()]


def _threads(ranks: list[RankFacts]) -> int:
    return sum(facts.threads for facts in ranks)


def is_crowded(machine: Environment) -> bool:
    return any(_threads(ranks) > cores_of(ranks) for ranks in _machines(machine))


def _shortage(ranks: list[RankFacts], where: str) -> Finding:
    cores, threads, quota = cores_of(ranks), _threads(ranks), ranks[0].cpu_quota
    room = f"a CPU quota of {cores:g}" if cores == quota else counted(int(cores), "core")
    if len(ranks) <= cores:
        fix = f"Use --threads {int(cores // len(ranks))}"
    else:
        fix = f"Use at most {counted(max(1, int(cores)), 'rank')} there, or more cores"
    return Finding(
        id="too-few-cores",
        message=f"Too few cores{where}: {counted(len(ranks), 'rank')} with "
        f"{counted(threads, 'thread')} in all share {room}, so they take turns, and that shows as "
        "compute and waiting.",
        fix=f"{fix}.",
    )


def _core_findings(result: Result) -> Iterator[Finding]:
    machine = environment_of(result)
    machines = _machines(machine)
    for ranks in [each for each in machines if _threads(each) > cores_of(each)][:1]:
        yield _shortage(ranks, f" on {machine.name_of_host(ranks[0].host)}" * (len(machines) > 1))
    for ranks in machines if machine.launcher == "mpirun" else ():
        cores = ranks[0].machine_cores
        if {len(facts.affinity) for facts in ranks} == {1} and cores > cores_of(ranks):
            yield Finding(
                id="bound-to-one-core",
                message=f"mpirun bound each rank to one core of the machine's {cores}. What that "
                "loses is compute, not communication.",
                fix="Start it with `--bind-to none`.",
            )
            break


def _noise_findings(result: Result) -> Iterator[Finding]:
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
