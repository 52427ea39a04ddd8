"""Pairs the rows of two results, and finds what got slower and how the environments differ."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from gradwire.results.comparison import Comparison, alpha_for_best_of, compare, least_ratio
from gradwire.results.environment import environment_of
from gradwire.results.schema import LIMIT, WATCH, Measurement, Result
from gradwire.results.sections import is_search_trial
from gradwire.results.settings import settings_of
from gradwire.results.statistics import launch_medians
from gradwire.units import format_rate, format_size

FEWEST_LAUNCHES = 5


@dataclass(frozen=True)
class Match:
    """Holds the same case in the old result and in the new one."""

    old: Measurement
    new: Measurement

    @property
    def comparison(self) -> Comparison:
        """Returns the new time over the old."""
        return compare(self.new, self.old, paired=False)


@dataclass(frozen=True)
class ResultDiff:
    """Holds the rows that two results have in common, and those that they do not."""

    matches: list[Match]
    # Rows that were timed before, and are absent or skipped now.
    missing: list[Measurement]
    failed: list[Measurement]
    added: list[Measurement]

    @property
    def gated(self) -> list[Match]:
        """Returns the matches that `--fail-slower` judges: all but the hardware limit's.

        No change of software can make the hardware slower.
        """
        return [each for each in self.matches if each.new.backend != LIMIT]

    @property
    def fewest_launches(self) -> int:
        """Returns the smallest number of launches behind any row that is judged.

        A watched job cannot be launched again, so it counts as having enough.
        """
        rows = [row for each in self.gated for row in (each.old, each.new)]
        counts = [
            FEWEST_LAUNCHES if r.benchmark == WATCH else len(launch_medians(r.samples))
            for r in rows
        ]
        return min(counts, default=0)

    def slower_than(self, allowed: float) -> list[Match]:
        """Returns the matches that are clearly slower now, by more than the share `allowed`.

        The rows divide the risk of a false alarm among them, so that more rows do not raise it.
        """
        alpha = alpha_for_best_of(len(self.gated) or 1)

        def is_slower(old: Measurement, new: Measurement) -> bool:
            verdict = compare(new, old, paired=False, threshold=allowed, alpha=alpha).verdict
            # One very slow launch widens the interval, and must not hide that all are slow.
            return verdict == "slower" or least_ratio(new, old) > (1 + allowed) ** 2

        return [match for match in self.gated if is_slower(match.old, match.new)]


def _identity(row: Measurement, loosely: bool) -> str:
    """Returns a key that is equal for rows of the same case.

    `loosely` ignores what one changes on purpose between two runs, which is the link's rate or a
    library's version. It also ignores what `import` could or could not tell about a run.
    """
    settings = dict(row.settings)
    if loosely:
        if "emulated" in settings:
            settings["emulated"] = settings["emulated"].get("ranks")
        if "library" in settings:
            settings["library"] = settings["library"].rstrip("0123456789. ")
        for name in ("link_bytes_per_second", "guessed", "unfinished", "ranks_in_doubt"):
            settings.pop(name, None)
    fields = [row.benchmark, row.backend, row.ranks, row.hosts, row.bytes, row.predicted, settings]
    return json.dumps([*fields, row.statistic], sort_keys=True)


def _by_identity(rows: list[Measurement], loosely: bool) -> dict[str, Measurement]:
    """Returns the rows by their identity, without those that share theirs with another row."""
    keys = [_identity(row, loosely) for row in rows]
    uses = Counter(keys)
    return {key: row for key, row in zip(keys, rows, strict=True) if uses[key] == 1}


def _timed_or_failed(result: Result) -> list[Measurement]:
    rows = [row for row in result.measurements if not is_search_trial(row)]
    return [row for row in rows if row.seconds or row.status == "failed"]


def diff_results(old: Result, new: Result) -> ResultDiff:
    """Pairs the rows of two results: first those with the same settings, and then loosely."""
    before = [row for row in _timed_or_failed(old) if row.status == "ok"]
    after = _timed_or_failed(new)
    missing, added = before, after
    partners: dict[int, Measurement] = {}
    for loosely in (False, True):
        olds, news = _by_identity(missing, loosely), _by_identity(added, loosely)
        partners |= {id(row): news[key] for key, row in olds.items() if key in news}
        taken = {*map(id, partners.values())}
        missing = [row for row in missing if id(row) not in partners]
        added = [row for row in added if id(row) not in taken]
    pairs = [Match(row, partners[id(row)]) for row in before if id(row) in partners]
    return ResultDiff(
        matches=[each for each in pairs if each.new.status == "ok"],
        missing=missing,
        failed=[row for row in after if row.status == "failed"],
        added=[row for row in added if row.status == "ok"],
    )


def _describe_environment(result: Result) -> dict[str, str]:
    """Returns each fact about the result's environment that could affect its times, as text."""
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
        "batch size": [result.workload.get("batch_size")],
        "profiled": [machine.profiled and "yes"],
    }
    for each in versions:
        for package, version in each.items():
            found.setdefault(package, []).append(version)
    return {
        name: ", ".join(sorted({*map(str, filter(None, each))})) for name, each in found.items()
    }


def differences(old: Result, new: Result) -> Iterator[tuple[str, str, str]]:
    """Yields each fact in which the environments differ: its name, old value and new value."""
    before, after = _describe_environment(old), _describe_environment(new)
    for name in before | after:
        if before.get(name, "") != after.get(name, ""):
            yield name, before.get(name) or "none", after.get(name) or "none"
