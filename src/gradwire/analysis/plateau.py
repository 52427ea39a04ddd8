"""The rate at which an imported sweep levels off, and the rate that its link should allow."""

from dataclasses import dataclass
from statistics import median

from gradwire.analysis.sections import Section
from gradwire.plan.traffic import bus_factor, ports_in_use
from gradwire.results.facts import environment_of, may_be_all_to_all
from gradwire.results.schema import Measurement

NORMAL = 0.75
# Two levels and switches that sum can double the busbw of a ring, and no more.
_MOST = 2
# A rate has levelled off if doubling the size adds less than this.
_FLAT = 1.1
# Below this size a rate may pause between protocols. Above this time, latency plays no part.
_LEAST_BYTES, _LONG_SECONDS = 2**20, 0.1
# One size alone shows no slope, but this one is past a small cluster's latency.
_LARGE = 256 * 2**20
_OVER_ONE_PORT = ("sendrecv", "stream", "pingpong")
_OVER_ALL_PORTS = ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce", "alltoall")


def bus_rate(row: Measurement) -> float:
    assert row.seconds
    return row.bytes / row.seconds.median * bus_factor(row.ranks, row.benchmark)


def kind_of(row: Measurement) -> str:
    return " ".join(filter(None, map(row.settings.get, ("dtype", "op"))))


@dataclass(frozen=True)
class Plateau:
    # busbw, in bytes a second.
    rate: float
    smallest: int
    largest: int
    reached: bool
    # The busbw that `--link` allows, if it was given and the run crossed it.
    allowed: float | None

    @property
    def is_low(self) -> bool:
        return self.reached and self.rate < NORMAL * (self.allowed or 0)

    @property
    def is_normal(self) -> bool:
        return self.allowed is not None and NORMAL <= self.rate / self.allowed <= _MOST


def _allowed(section: Section) -> float | None:
    machine, row = environment_of(section.result), section.timed[0]
    link = machine.link_bytes_per_second
    if not link or row.hosts == 1 or row.ranks == 1 or may_be_all_to_all(row):
        return None
    if row.benchmark in (*_OVER_ONE_PORT, "duplex"):
        return link / machine.link_ports * (2 if row.benchmark == "duplex" else 1)
    if row.benchmark not in _OVER_ALL_PORTS or not row.hosts:
        return None
    each = row.ranks / row.hosts
    groups: int = row.settings.get("groups", 1)  # that ran side by side, and shared the ports
    rate = link * ports_in_use(machine.link_ports, each * groups) / groups
    if row.benchmark == "alltoall":  # every rank's data crosses, where a ring enters a host once
        rate *= (row.ranks - 1) / (each * (row.ranks - each))
    return rate


def plateau(section: Section) -> Plateau | None:
    """From the largest sizes alone, so that where a sweep starts does not matter.

    Of several types and operations, it is the first one's.
    """
    rows = [row for row in section.timed if row.settings.get("clock") != "cpu"]
    rates: dict[int, float] = {}
    for row in rows:
        if kind_of(row) == kind_of(rows[0]):
            rates[row.bytes] = max(bus_rate(row), rates.get(row.bytes, 0))
    if not any(rates.values()):
        return None
    largest = max(rates)
    before = max((size for size in rates if 2 * size <= largest), default=None)
    flat = rates[largest] < _FLAT * rates[before] if before else largest >= _LARGE
    lasts = largest * bus_factor(rows[0].ranks, rows[0].benchmark) / rates[largest]
    reached = largest >= _LEAST_BYTES and (flat or lasts >= _LONG_SECONDS)
    top = [size for size in rates if size >= (largest / 2 if reached else largest)]
    return Plateau(
        median(rates[size] for size in top), min(top), largest, reached, _allowed(section)
    )
