"""What measured and imported results say about a link, a host and a model's compute."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from gradwire.analysis.prediction.playing import Work
from gradwire.analysis.sections import Section, sections
from gradwire.plan.traffic import bus_factor, crossing_factor
from gradwire.results.facts import environment_of, may_be_all_to_all
from gradwire.results.schema import LIMIT, LOCAL, Measurement, Result

# A rate is taken from sizes of at least the first, and a latency from those up to the second.
_LARGE, _SMALL = 2**20, 2**16
_RINGS = ("allreduce", "allgather", "reduce_scatter")


class Link(NamedTuple):
    # Bytes a second: what it delivered, and what it is sold as if that is known.
    rate: float
    nominal: float | None
    latency: float | None
    hosts: int
    ranks_per_host: int
    ports: int


class Compute(NamedTuple):
    work: Work
    ranks_per_host: int
    batch: int | None


class _Timing(NamedTuple):
    backend: str
    ranks: int
    hosts: int
    # The bytes that the busiest link carried, or on one host those of busbw.
    carried: float
    hops: int
    size: int
    seconds: float


@dataclass
class Fit:
    """By backend. A later result takes the place of an earlier one."""

    links: dict[str, Link] = field(default_factory=dict)
    insides: dict[str, float] = field(default_factory=dict)
    # By the model, its device and the bytes of its gradients, which tell its types apart.
    computes: dict[tuple[str, str, int], list[Compute]] = field(default_factory=dict)
    most_ranks_per_host: int = 1
    on_gpus: bool = False

    def link_for(self, backend: str) -> Link | None:
        return self.links.get(backend) or next(reversed(self.links.values()), None)

    @property
    def ranks_per_host(self) -> int:
        """Those of the latest link, if there is one."""
        return next((link.ranks_per_host for link in reversed(self.links.values())), 1)


def _is_plain(row: Measurement) -> bool:
    settings = row.settings
    return not (
        row.backend in (LIMIT, LOCAL)
        or row.ranks < max(2, row.hosts)
        or not row.hosts
        or settings.get("wire_dtype")
        or settings.get("buffers") == "shared"
        or settings.get("algorithm", "native") != "native"
        or settings.get("clock") == "cpu"
        or settings.get("groups", 1) > 1  # side by side, they share a link
        or may_be_all_to_all(row)
    )


def _timings(section: Section) -> Iterator[_Timing]:
    for row in filter(_is_plain, section.timed):
        assert row.seconds
        seconds, collective = row.seconds.median, row.benchmark
        if collective == "train" and row.settings["strategy"] in ("allreduce", "ps", "ddp"):
            seconds, collective = row.exchange_seconds or 0, "allreduce"
        backend = "nccl" if row.backend == "rccl" else row.backend
        place = backend, row.ranks, row.hosts
        if collective in _RINGS and seconds >= 1e-12:
            passes = 2 if collective == "allreduce" else 1
            factor = crossing_factor("", backend, row.ranks, row.hosts) or bus_factor(row.ranks)
            hops = passes * math.ceil(math.log2(row.hosts))
            yield _Timing(*place, row.bytes * factor * passes / 2, hops, row.bytes, seconds)
        elif collective in ("latency", "bandwidth", "pingpong", "stream") and row.hosts > 1:
            # A stream's small messages overlap, so they show no latency.
            yield _Timing(*place, row.bytes, int(collective != "stream"), row.bytes, seconds)


def _fit_rates(section: Section, fit: Fit) -> None:
    machine = environment_of(section.result)
    groups: dict[tuple[str, bool], list[_Timing]] = {}
    for each in _timings(section):
        groups.setdefault((each.backend, each.hosts > 1), []).append(each)
    for (backend, across), timings in groups.items():
        most = max((each.hosts, each.ranks, each.size) for each in timings)
        if most[2] < _LARGE:
            continue
        rates = [e.carried / e.seconds for e in timings if (e.hosts, e.ranks, e.size) == most]
        # Of many links, the slowest sets the pace.
        rate = min(rates) if section.kind == "links" else median(rates)
        hosts, each_host = most[0], most[1] // most[0]
        fit.most_ranks_per_host = max(fit.most_ranks_per_host, each_host)
        if not across:
            fit.insides[backend] = rate
            continue
        small = [e for e in timings if e.size <= _SMALL and e.hops]
        latency = min((e.seconds / e.hops for e in small), default=None)
        # Where the log does not say, a GPU is taken to have a port of its own.
        ports = machine.link_ports if machine.link or backend != "nccl" else each_host
        if section.kind == "links":
            hosts = max(hosts, len(machine.hosts))
        fit.links.pop(backend, None)
        fit.links[backend] = Link(rate, machine.link, latency, hosts, each_host, ports)


def _fit_work(section: Section, fit: Fit) -> None:
    found: dict[tuple[str, str, int], list[Compute]] = {}
    for row in section.timed:
        if row.settings["strategy"] != "none" or not row.seconds:
            continue
        slowest = max(row.parts, key=lambda parts: sum(parts.values()), default={})
        parts = [slowest.get(name, 0) for name in ("compute", "optimizer", "data")]
        parts = parts if sum(parts) > 0 else [1, 0, 0]
        # The parts are of a few steps, and the median of many.
        compute, optimizer, data = (part / sum(parts) * row.seconds.median for part in parts)
        key = row.settings.get("model", ""), row.settings.get("device", "cpu"), row.bytes
        batch = row.settings.get("batch_size") or section.result.workload.get("batch_size")
        each = Compute(Work(compute, optimizer, data), row.ranks // max(row.hosts, 1), batch)
        found.setdefault(key, []).append(each)
    fit.computes |= found


def fit_to(results: list[Result]) -> Fit:
    fit = Fit()
    # Within a result, a sum is better evidence than a training step or a pair of hosts.
    order = ("links", "tuning", "train", "allreduce", "imported")
    for result in results:
        useful = [section for section in sections(result) if section.kind in order]
        for section in sorted(useful, key=lambda section: order.index(section.kind)):
            _fit_rates(section, fit)
            if section.kind == "train":
                _fit_work(section, fit)
            fit.on_gpus |= any(
                row.backend in ("nccl", "rccl") or row.settings.get("device") == "cuda"
                for row in section.timed
            )
    return fit
