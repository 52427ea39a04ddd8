"""Finds why a training step takes longer than it would on one rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from gradwire.benchmarks.allreduce.findings import crossing_of_algorithm
from gradwire.benchmarks.train.advice import change_to
from gradwire.benchmarks.train.uneven_work import uneven_work_findings
from gradwire.comm.algorithms.traffic import crossing_factor, fsdp_all_reduces, ports_in_use
from gradwire.results.comparison import alpha_for_best_of, compare
from gradwire.results.environment import Environment, environment_of
from gradwire.results.findings.machine import is_crowded
from gradwire.results.ranking import name_of
from gradwire.results.schema import Finding, Measurement
from gradwire.results.sections import Section
from gradwire.results.settings import settings_of
from gradwire.results.throughput import batches_vary, rank_step_times, step_batches
from gradwire.results.throughput import compared_seconds as _step
from gradwire.training.strategies.registry import is_lossy, strategy_of
from gradwire.units import format_rate, format_seconds, times

# Each is a share of the step.
_LATE, _LATE_IF_CROWDED, _LOADER, _EXPOSED, _UNEXPLAINED, _GAIN = 0.1, 0.3, 0.25, 0.2, 0.25, 0.05
# A shorter delay may come from the operating system's scheduler.
_LEAST_LATE_SECONDS = 2e-3
_OWN_PARTS = ("data", "compute", "optimizer")


def _part(row: Measurement, name: str) -> list[float]:
    """Returns each rank's seconds in one part of the step."""
    return [parts.get(name, 0) for parts in row.parts] or [0]


def _excess(values: list[float], rank: int) -> float:
    """Returns by how much one rank's value exceeds the median of the others'."""
    return values[rank] - median(values[:rank] + values[rank + 1 :])


def _usually_has_most(row: Measurement, rank: int) -> bool:
    """Returns whether the rank's batch is larger than the others' in three steps of four."""
    steps = [step for step in step_batches(row) if rank < len(step) > 1]
    return sum(_excess([*map(float, step)], rank) > 0 for step in steps) >= 0.75 * len(steps)


def _all_reduces_per_step(row: Measurement) -> float:
    """Returns the bytes that a step sends, as a multiple of one all-reduce of the gradients."""
    traffic = strategy_of(row).traffic
    if traffic == "fsdp":
        return fsdp_all_reduces(row.backend) * (settings_of(row).accumulate or 1)
    return 2 if traffic == "allreduce+broadcast" else 1


@dataclass(frozen=True)
class _Steps:
    """Holds the rows on the most ranks. Each method yields one kind of finding, if it applies."""

    synchronised: list[Measurement]
    none: Measurement | None
    machine: Environment

    @property
    def fastest(self) -> Measurement:
        return min(self.synchronised, key=_step)

    @property
    def fastest_with_parts(self) -> Measurement:
        """Returns the fastest row whose step was split into parts, which that of `fsdp` is not."""
        return min(self.synchronised, key=lambda row: (not row.parts, _step(row)))

    @property
    def exact(self) -> list[Measurement]:
        return [row for row in self.synchronised if not is_lossy(row)]

    @property
    def ddp(self) -> Measurement | None:
        """Returns the fastest row that uses only what PyTorch ships with, and is exact."""
        rows = [row for row in self.exact if strategy_of(row).kind == "torch"]
        return min((row for row in rows if row.backend != "gradwire"), key=_step, default=None)

    def straggler(self) -> Iterator[Finding]:
        """Yields the rank that the others wait for, and the part of the step that delays it."""
        row = self.fastest_with_parts
        if len(row.parts) < 2:
            return
        waits = _part(row, "waiting")
        rank = waits.index(min(waits))
        late = -_excess(waits, rank)
        share = _LATE_IF_CROWDED if is_crowded(self.machine) else _LATE
        if late < max(share * _step(row), _LEAST_LATE_SECONDS):
            return
        # The parts are of a few steps. A rank that is really late is so in the others too.
        steps = rank_step_times(self.none) if self.none else []
        steps = [step for step in steps if len(step) == len(waits)]
        if not steps and batches_vary(row) and not _usually_has_most(row, rank):
            return
        if steps and sorted(_excess(step, rank) for step in steps)[len(steps) // 4] < late / 2:
            return
        cause = max(_OWN_PARTS, key=lambda name: _excess(_part(row, name), rank))
        hosts = {facts.rank: facts.host for facts in self.machine.ranks}
        known = len(hosts) == len(waits) and rank in hosts and len(self.machine.hosts) > 1
        where = f" on {self.machine.name_of_host(hosts[rank])}" if known else ""
        fix = {
            "data": "Check its share of the data, and the disk that it reads.",
            "compute": "Check its batches' sizes, its cores or GPU, and what else runs there.",
        }
        yield Finding(
            id="straggler",
            ranks=(rank,),
            seconds=late,
            message=f"Rank {rank}{where} is late by {format_seconds(late)} of a "
            f"{format_seconds(_step(row))} step: it waits {format_seconds(waits[rank])}, and the "
            f"others {format_seconds(waits[rank] + late)}. It loses the time in {cause}, "
            "not in the network.",
            fix=fix.get(cause, fix["compute"]),
        )

    @property
    def loader_is_slow(self) -> bool:
        """Returns whether every rank's loader is slow. If only one is, that rank is a straggler."""
        row = self.fastest_with_parts
        data = min(_part(row, "data"))
        # The parts are medians too, so a few long steps hide nothing.
        assert row.seconds
        return data >= _LOADER * row.seconds.median and data >= _part(row, "transfer")[0]

    def slow_loader(self) -> Iterator[Finding]:
        row = self.fastest_with_parts
        data = median(_part(row, "data"))
        yield Finding(
            id="slow-data",
            seconds=data,
            message=f"The data loader is the slow part: {format_seconds(data)} of a "
            f"{format_seconds(_step(row))} step, against "
            f"{format_seconds(_part(row, 'transfer')[0])} of exposed transfer.",
            fix="Give the DataLoader more num_workers, or prepare the data beforehand.",
        )

    def exposed(self) -> Iterator[Finding]:
        """Yields the communication that holds up the step, or else that which slows the compute."""
        row = self.ddp if self.ddp and self.ddp.parts else self.fastest_with_parts
        if strategy_of(row).traffic == "fsdp":
            return
        exposed, whole = _part(row, "transfer")[0], row.exchange_seconds
        if exposed < _EXPOSED * _step(row):
            yield from self._slowed_compute(row, exposed)
            return
        hidden = ""
        if whole and whole > 1.1 * exposed:
            hidden = f", with another {format_seconds(whole - exposed)} hidden behind compute"
        fix = "To shrink that share, use a larger batch, or several micro-batches a step under "
        fix += "no_sync()."
        if row.hosts > 1 and self.exact == self.synchronised:
            fix += (
                " Lossy options send far less: try --strategy allreduce,diloco,ddp with "
                "--wire-dtype none,int8,int4."
            )
        yield Finding(
            id="exposed-communication",
            seconds=exposed,
            message=f"Communication holds up {name_of(row)} for {format_seconds(exposed)} of a "
            f"{format_seconds(_step(row))} step{hidden}.",
            fix=fix,
        )

    def _slowed_compute(self, row: Measurement, exposed: float) -> Iterator[Finding]:
        if not self.none or compare(self.none, row).verdict != "faster":
            return
        lost = _step(row) - _step(self.none)
        if lost - max(_part(row, "waiting")) >= _EXPOSED * _step(row):
            yield Finding(
                id="communication-slows-compute",
                seconds=lost,
                message=f"Synchronising adds {format_seconds(lost)} to a step of {name_of(row)}, "
                f"of which only {format_seconds(exposed)} is exposed transfer. The rest shows as "
                "slower compute, because the same cores also copy and send the gradients.",
                fix="Leave a core free for communication, or use a larger batch.",
            )

    def unexplained(self) -> Iterator[Finding]:
        """Yields the time that neither the compute nor the link's rate accounts for."""
        row, link = self.fastest, self.machine.link
        if not (link and self.none and row.hosts > 1):
            return
        link *= ports_in_use(self.machine.link_ports, row.ranks / row.hosts)
        factor = crossing_factor(strategy_of(row).traffic, row.backend, row.ranks, row.hosts)
        if "algorithm" in strategy_of(row).options:
            factor = crossing_of_algorithm(row, self.machine) or factor
        # As if nothing overlapped, and as if the wire were no narrower than the gradients.
        crossing = _all_reduces_per_step(row) * row.bytes * factor / link
        rest = _step(row) - _step(self.none) - crossing
        if rest >= _UNEXPLAINED * _step(row):
            yield Finding(
                id="unexplained-time",
                seconds=rest,
                message=f"A step of {name_of(row)} takes {format_seconds(_step(row))}. The step "
                f"without synchronisation explains {format_seconds(_step(self.none))} and a link "
                f"of {format_rate(link)} at most {format_seconds(crossing)}; the other "
                f"{format_seconds(rest)} is unexplained.",
                fix="`gradwire doctor` tests the links, and --trace-file shows a timeline.",
            )

    def one_host_faster(self, base: Measurement, repeats: float) -> Iterator[Finding]:
        """Yields a finding if `repeats` steps of `base`, on one host, take less than one here."""
        row = self.fastest
        ratio, _, _, verdict = compare(row, base, threshold=repeats - 1)
        if row.hosts < 2 or ratio < (1 + _GAIN) * repeats or verdict != "slower":
            return
        alone = _step(row) / ratio * repeats
        exposed, link = _part(row, "transfer")[0], self.machine.link
        excess = _step(row) - alone
        remedy = "A faster link alone would not change that"
        if strategy_of(row).traffic == "fsdp":
            remedy = "`gradwire predict` gives the link rate that it would need"
        if exposed > excess:
            speedup = exposed / (exposed - excess)  # as if no more of it were hidden than now
            rate = format_rate(link * speedup) if link else f"{times(speedup)} as fast"
            remedy = f"{row.hosts} hosts are faster than one if the link is at least {rate}"
        yield Finding(
            id="one-host-faster",
            seconds=excess,
            message=f"One host is faster than {row.hosts}: it would get through the same samples "
            f"in about {format_seconds(alone)}, against {format_seconds(_step(row))} with "
            f"{name_of(row)}.",
            fix=f"{remedy}.",
        )

    def faster_strategy(self) -> Iterator[Finding]:
        """Yields the strategy that is clearly faster than PyTorch's own, with the code for it."""
        ddp = self.ddp
        if ddp is None:
            return
        # A lossy option trains another model, so it gets a finding of its own.
        best = min(self.exact, key=_step)
        if ratio := self._gain(best, ddp, len(self.exact) - 1):
            yield Finding(
                id="faster-strategy",
                severity="info",
                seconds=_step(ddp) * (1 - 1 / ratio),
                message=f"{name_of(best)} is {times(ratio)} as fast as {name_of(ddp)}.",
                fix=f"To use it: {change_to(best)}",
            )

    def faster_lossy_option(self) -> Iterator[Finding]:
        """Yields the lossy option that is clearly faster than every exact one."""
        lossy = [*filter(is_lossy, self.synchronised)]
        if not (lossy and self.exact):
            return
        best, exact = min(lossy, key=_step), min(self.exact, key=_step)
        if ratio := self._gain(best, exact, len(lossy)):
            yield Finding(
                id="faster-lossy-option",
                severity="info",
                seconds=_step(exact) * (1 - 1 / ratio),
                message=f"A step of {name_of(best)} is {times(ratio)} as fast as one of "
                f"{name_of(exact)}. It is lossy, so it may need more steps for the same loss.",
                fix=f"Compare the loss on your own data, with: {change_to(best)}",
            )

    @staticmethod
    def _gain(best: Measurement, base: Measurement, candidates: int) -> float | None:
        """Returns how many times as fast the best of the candidates is, if that is clear."""
        ratio, _, _, verdict = compare(base, best, alpha=alpha_for_best_of(max(2, candidates)))
        return ratio if ratio >= 1 + _GAIN and verdict == "slower" else None


def training_findings(section: Section) -> Iterator[Finding]:
    """Yields the findings about the steps on the most ranks."""
    ranks = max((row.ranks for row in section.timed), default=0)
    rows = [row for row in section.timed if row.ranks == ranks]
    synchronised = [row for row in rows if strategy_of(row).synchronises]
    if not synchronised:
        return
    none = next((row for row in rows if strategy_of(row).is_unsynchronised_baseline), None)
    steps = _Steps(synchronised, none, environment_of(section.result))
    yield from steps.straggler()
    yield from uneven_work_findings(steps.fastest, steps.none)
    if steps.loader_is_slow:
        yield from steps.slow_loader()
        return
    if ranks == 1:
        return
    # A measured host is better evidence than hosts that do not synchronise.
    measured = [
        (row, ranks / row.ranks)
        for row in section.timed
        if row.hosts == 1 and strategy_of(row).synchronises
    ]
    if bases := measured or ([(none, none.hosts)] if none else []):
        yield from steps.one_host_faster(*min(bases, key=lambda each: _step(each[0]) * each[1]))
    yield from steps.unexplained()
    yield from steps.exposed()
    yield from steps.faster_strategy()
    yield from steps.faster_lossy_option()


def tuning_findings(section: Section) -> Iterator[Finding]:
    """Yields the faults that no plan can fix. The recommendations cover the rest."""
    if rows := [row for row in section.timed if row.parts]:
        steps = _Steps(rows, None, environment_of(section.result))
        yield from steps.straggler()
        yield from uneven_work_findings(steps.fastest, steps.none)
        yield from steps.slow_loader() if steps.loader_is_slow else ()
