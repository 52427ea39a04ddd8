"""Two results, row against row."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gradwire.results.comparison import Comparison, alpha_for_best_of, compare, least_ratio
from gradwire.results.environment import environment_of
from gradwire.results.schema import LIMIT, Measurement, Result
from gradwire.results.sections import is_search_trial
from gradwire.results.settings import settings_of
from gradwire.results.statistics import launch_medians
from gradwire.units import format_rate, format_size

FEWEST_LAUNCHES = 5


@dataclass(frozen=True)
class Match:
    old: Measurement
    new: Measurement

    @property
    def comparison(self) -> Comparison:
        """Returns the new time over the old."""
        return compare(self.new, self.old, paired=False)

    @property
    def least_ratio(self) -> float:
        """The fastest new launch over the slowest old one. One very slow launch widens the
        interval, and must not hide that all are slow."""
        return least_ratio(self.new, self.old)


@dataclass(frozen=True)
class ResultDiff:
    matches: list[Match]
    # Rows that were timed before, and are absent or skipped now.
    missing: list[Measurement]
    failed: list[Measurement]
    added: list[Measurement]

    @property
    def gated(self) -> list[Match]:
        """The limit is the hardware's figure, and no upgrade can hurt it."""
        return [each for each in self.matches if each.new.backend != LIMIT]

    @property
    def fewest_launches(self) -> int:
        rows = [row for each in self.gated for row in (each.old, each.new)]
        return min((len(launch_medians(row.samples)) for row in rows), default=0)

    def slower_than(self, allowed: float) -> list[Match]:
        """Each row gets its share of the risk, so that many rows raise no more false alarms."""
        gated = self.gated
        alpha = alpha_for_best_of(len(gated) or 1)
        return [
            each
            for each in gated
            if compare(each.new, each.old, paired=False, threshold=allowed, alpha=alpha).verdict
            == "slower"
            or each.least_ratio > (1 + allowed) ** 2
        ]


def _identity(row: Measurement, loosely: bool = False) -> str:
    settings = dict(row.settings)
    if loosely:  # what one changes on purpose between two runs: the link, or a library's version
        if "emulated" in settings:
            settings["emulated"] = settings["emulated"].get("ranks")
        if "library" in settings:
            settings["library"] = settings["library"].rstrip("0123456789. ")
        # Nor does what an import could tell about a run make its rows another case.
        for name in ("link_bytes_per_second", "guessed", "unfinished", "ranks_in_doubt"):
            settings.pop(name, None)
    fields = [row.benchmark, row.backend, row.ranks, row.hosts, row.bytes, row.predicted, settings]
    return json.dumps([*fields, row.statistic], sort_keys=True)


def _unique(rows: list[Measurement], key: Callable[[Measurement], str]) -> dict[str, Measurement]:
    keys = [*map(key, rows)]
    uses = Counter(keys)
    return {name: row for name, row in zip(keys, rows, strict=True) if uses[name] == 1}


def diff_results(old: Result, new: Result) -> ResultDiff:
    before = [
        row
        for row in old.measurements
        if not is_search_trial(row) and row.status == "ok" and row.seconds
    ]
    after = [
        row
        for row in new.measurements
        if not is_search_trial(row) and (row.status == "failed" or row.seconds)
    ]
    partners: dict[int, Measurement] = {}
    for key in (_identity, lambda row: _identity(row, loosely=True)):
        taken = {*map(id, partners.values())}
        news = _unique([row for row in after if id(row) not in taken], key)
        olds = _unique([row for row in before if id(row) not in partners], key)
        partners |= {id(row): news[name] for name, row in olds.items() if name in news}
    pairs = [Match(row, partners[id(row)]) for row in before if id(row) in partners]
    taken = {*map(id, partners.values())}
    return ResultDiff(
        matches=[each for each in pairs if each.new.status == "ok"],
        missing=[row for row in before if id(row) not in partners],
        failed=[row for row in after if row.status == "failed"],
        added=[row for row in after if id(row) not in taken and row.status == "ok"],
    )


def _described(result: Result) -> dict[str, str]:
    machine = environment_of(result)
    ranks, shaped = machine.ranks, machine.emulated and machine.emulated.link_bytes_per_second
    links = shaped or [*filter(None, [machine.link_bytes_per_second])]
    versions = [machine.versions, *(facts.versions for facts in ranks)]
    transports = [e.nccl_transport for e in ranks] + [job.nccl_transport for job in machine.jobs]
    found: dict[str, list[object]] = {
        "system": [machine.system],
        "processor": [machine.processor],
        "cores": [machine.cores],
        "CPU quota": [machine.cpu_quota],
        "memory": [machine.memory_bytes and format_size(machine.memory_bytes)],
        "launcher": [machine.launcher],
        "hosts": [*machine.hosts],
        "link": [format_rate(rate) + " (emulated)" * bool(shaped) for rate in links],
        "interfaces": [facts.interface for facts in ranks],
        "cores per rank": [len(facts.affinity) for facts in ranks],
        "threads per rank": [facts.threads for facts in ranks],
        "GPU": [facts.gpu for facts in ranks],
        "NCCL transport": [*transports],
        "libraries": [settings_of(row).library for row in result.measurements],
        "batch": [result.workload.get("batch_size")],
        "profiled": [machine.profiled and "yes"],
    }
    for each in versions:
        for package, version in each.items():
            found.setdefault(package, []).append(version)
    return {
        name: ", ".join(sorted({*map(str, filter(None, each))})) for name, each in found.items()
    }


def differences(old: Result, new: Result) -> Iterator[tuple[str, str, str]]:
    """What differs between the two environments: its name, and its value in each."""
    before, after = _described(old), _described(new)
    for name in before | after:
        if before.get(name, "") != after.get(name, ""):
            yield name, before.get(name) or "none", after.get(name) or "none"
