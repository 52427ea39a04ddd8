"""Derives a link's rate and latency, and a model's compute, from measured or imported results."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from typing import NamedTuple

from gradwire.comm.algorithms.traffic import (
    bus_factor,
    crossing_factor,
    least_wire_share,
    ports_in_use,
    wire_share,
)
from gradwire.importers.line_rate import IMPOSSIBLE, doubt_about
from gradwire.importers.plateau import plateau
from gradwire.predict.simulator import Work
from gradwire.results.environment import environment_of, link_of
from gradwire.results.schema import LIMIT, LOCAL, Measurement, Result
from gradwire.results.sections import Section, sections
from gradwire.results.settings import may_be_all_to_all, settings_of
from gradwire.results.throughput import compared_seconds
from gradwire.training.strategies.registry import is_lossy, strategy_of
from gradwire.units import format_rate, format_size

# A rate is taken from sizes of at least the first, and a latency from those up to the second.
_LARGE, _SMALL = 2**20, 2**16
_RINGS = ("allreduce", "allgather", "reduce_scatter")


class Link(NamedTuple):
    """Describes the link between hosts, as one backend was measured on it."""

    # Bytes a second: what it delivered, and what it is sold as if that is known.
    rate: float
    nominal: float | None
    latency: float | None
    hosts: int
    ranks_per_host: int
    ports: int
    # What was on the wire if each host summed its own first. None if `rate` already counts that.
    tree_rate: float | None = None

    @property
    def line_rate(self) -> float | None:
        """Returns the nominal rate of the ports that the measured ranks used."""
        return self.nominal and self.nominal * ports_in_use(self.ports, self.ranks_per_host)

    @property
    def beat_line_rate(self) -> bool:
        """Returns whether `rate` exceeds what a ring can get, and so holds only on those hosts."""
        return bool(self.tree_rate and self.line_rate and self.rate > self.line_rate)

    def on_the_wire(self) -> "Link":
        """Returns the link with a rate that other hosts and other collectives can expect."""
        if not (self.beat_line_rate and self.tree_rate and self.nominal):
            return self
        return self._replace(rate=min(self.tree_rate, self.nominal), tree_rate=None)


class Compute(NamedTuple):
    """Holds a rank's measured work in a step, with the ranks per host and the batch size."""

    work: Work
    ranks_per_host: int
    batch: int | None


class _Timing(NamedTuple):
    """Holds one measured collective, with the bytes and the hops that it needed."""

    backend: str
    ranks: int
    hosts: int
    # The bytes that the busiest link carried, or on one host those of busbw.
    carried: float
    hops: int
    size: int
    seconds: float
    collective: str


@dataclass
class Fit:
    """Holds all that the results say, by backend. A later result replaces an earlier one."""

    links: dict[str, Link] = field(default_factory=dict)
    host_rates: dict[str, float] = field(default_factory=dict)
    # By the model, its device and the bytes of its gradients, which tell its types apart.
    computes: dict[tuple[str, str, int], list[Compute]] = field(default_factory=dict)
    most_ranks_per_host: int = 1
    on_gpus: bool = False
    # Doubts about the results, each as a sentence.
    notes: list[str] = field(default_factory=list)

    def for_cluster(self, hosts: int, ranks_per_host: int, only_all_reduces: bool) -> "Fit":
        """Returns the fit without any rate that holds only for another cluster's all-reduce."""
        links = {
            backend: link
            if only_all_reduces and (link.hosts, link.ranks_per_host) == (hosts, ranks_per_host)
            else link.on_the_wire()
            for backend, link in self.links.items()
        }
        return replace(self, links=links)

    def link_for(self, backend: str) -> Link | None:
        """Returns the backend's own link, or else the latest of any backend."""
        return self.links.get(backend) or next(reversed(self.links.values()), None)

    @property
    def ranks_per_host(self) -> int:
        """Returns the ranks per host of the latest link, or 1 if there is none."""
        return next((link.ranks_per_host for link in reversed(self.links.values())), 1)


def _is_plain(row: Measurement) -> bool:
    """Returns whether the row is of a backend's default collective on ordinary tensors."""
    settings = settings_of(row)
    return not (
        row.backend in (LIMIT, LOCAL)
        or row.ranks < max(2, row.hosts)
        or not row.hosts
        or is_lossy(row)
        or settings.buffers == "shared"
        or (settings.algorithm or "native") != "native"
        or settings.clock == "cpu"
        or settings.groups > 1  # side by side, they share a link
        or settings.ranks_in_doubt
        or may_be_all_to_all(row)
    )


def _timings(section: Section) -> Iterator[_Timing]:
    """Yields the section's rows that say something about a link or a host's bandwidth."""
    for row in filter(_is_plain, section.timed):
        assert row.seconds
        seconds, collective = row.seconds.median, row.benchmark
        if collective == "train" and strategy_of(row).traffic in ("allreduce", "sharded"):
            seconds, collective = row.exchange_seconds or 0, "allreduce"
        backend = "nccl" if row.backend == "rccl" else row.backend
        place = backend, row.ranks, row.hosts
        if collective in _RINGS and seconds >= 1e-12:
            passes = 2 if collective == "allreduce" else 1
            factor = crossing_factor("", backend, row.ranks, row.hosts) or bus_factor(row.ranks)
            hops = passes * math.ceil(math.log2(row.hosts))
            carried = row.bytes * factor * passes / 2
            yield _Timing(*place, carried, hops, row.bytes, seconds, collective)
        elif collective in ("latency", "bandwidth", "pingpong", "stream") and row.hosts > 1:
            # A stream's small messages overlap, so they show no latency.
            hops = int(collective != "stream")
            yield _Timing(*place, row.bytes, hops, row.bytes, seconds, collective)


def _fit_link(
    section: Section, timings: list[_Timing], top: _Timing, rate: float, fit: Fit
) -> None:
    """Records the link that `timings` crossed. `top` is the one whose rate is `rate`."""
    (nominal, ports), each_host = link_of(section.result), top.ranks // top.hosts
    if section.result.environment.get("emulated"):
        nominal = environment_of(section.result).link
    tree_rate = None
    # These libraries choose their own algorithm, while `rate` assumes a ring.
    if top.backend in ("nccl", "mpi"):
        place = top.collective, top.ranks, top.hosts
        if nominal and rate * least_wire_share(*place) > IMPOSSIBLE * nominal:
            fit.notes.append(
                f"A result shows {format_rate(rate)} between hosts, too much for its link of "
                f"{format_rate(nominal)}, so it is not used. Its --link may be wrong, or its hosts "
                "may share one NVLink domain."
            )
            return
        tree_rate = rate * wire_share(*place) if wire_share(*place) < 1 else None
    small = [each for each in timings if each.size <= _SMALL and each.hops]
    latency = min((each.seconds / each.hops for each in small), default=None)
    if not nominal and top.backend == "nccl":
        ports = each_host  # where the log does not say, a GPU is taken to have a port of its own
    hosts = top.hosts
    if section.kind == "links":
        hosts = max(hosts, len(environment_of(section.result).hosts))
    fit.links.pop(top.backend, None)
    fit.links[top.backend] = Link(rate, nominal, latency, hosts, each_host, ports, tree_rate)


def _fit_rates(section: Section, fit: Fit) -> None:
    """Records each backend's rate between hosts and inside one, from its largest run."""
    sweep = plateau(section) if section.kind == "imported" else None
    unaligned = {point.size for point in sweep.unaligned} if sweep else set()
    groups: dict[tuple[str, bool], list[_Timing]] = {}
    for each in _timings(section):
        if each.size not in unaligned:
            groups.setdefault((each.backend, each.hosts > 1), []).append(each)
    for (backend, across), timings in groups.items():
        top = max(timings, key=lambda each: (each.hosts, each.ranks, each.size))
        if top.size < _LARGE:
            continue
        most = top.hosts, top.ranks, top.size
        rates = [e.carried / e.seconds for e in timings if (e.hosts, e.ranks, e.size) == most]
        # Of many links, the slowest sets the pace.
        rate = min(rates) if section.kind == "links" else median(rates)
        fit.most_ranks_per_host = max(fit.most_ranks_per_host, top.ranks // top.hosts)
        if sweep and (doubt := doubt_about(section)):
            fit.notes.append(
                f"The rate at {format_size(top.size)} of an imported run is used, although {doubt}."
            )
        if sweep and sweep.peak:
            fit.notes.append(
                f"An imported run's bandwidth falls at its largest size, {format_size(top.size)}, "
                "and the lower rate is used."
            )
        if across:
            _fit_link(section, timings, top, rate, fit)
        else:
            fit.host_rates[backend] = rate


def _fit_work(section: Section, fit: Fit) -> None:
    """Records a step's compute, optimizer and data time, from rows without synchronisation."""
    found: dict[tuple[str, str, int], list[Compute]] = {}
    for row in section.timed:
        if not strategy_of(row).is_unsynchronised_baseline or not row.seconds:
            continue
        slowest = max(row.parts, key=lambda parts: sum(parts.values()), default={})
        parts = [slowest.get(name, 0) for name in ("compute", "optimizer", "data")]
        parts = parts if sum(parts) > 0 else [1, 0, 0]
        # The parts are of a few steps, and the step's time of many.
        compute, optimizer, data = (part / sum(parts) * compared_seconds(row) for part in parts)
        key = settings_of(row).model, (settings_of(row).device or "cpu"), row.bytes
        batch = settings_of(row).batch_size or section.result.workload.get("batch_size")
        count = settings_of(row).accumulate or 1
        work = Work(compute / count, optimizer, data / count)
        each = Compute(work, row.ranks // max(row.hosts, 1), batch)
        found.setdefault(key, []).append(each)
    fit.computes |= found


def fit_to(results: list[Result]) -> Fit:
    """Returns what the results say about the links, the hosts and the compute."""
    fit = Fit()
    # Within a result, an all-reduce is better evidence than a training step or a pair of hosts.
    order = ("links", "tuning", "train", "allreduce", "imported")
    for result in results:
        useful = [section for section in sections(result) if section.kind in order]
        for section in sorted(useful, key=lambda section: order.index(section.kind)):
            _fit_rates(section, fit)
            if section.kind == "train":
                _fit_work(section, fit)
            fit.on_gpus |= any(
                row.backend in ("nccl", "rccl") or settings_of(row).device == "cuda"
                for row in section.timed
            )
    return fit
