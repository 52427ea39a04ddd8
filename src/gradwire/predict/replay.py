"""Replays a job's real steps, as they were or with a change.

Each rank does its own work as it was recorded. A collective begins once all ranks have started it
and the link is free, and a rank stops where it needs the result. No time of waiting is taken from
the record, so a replay of the job as it was tests whether these rules explain it.
"""

import heapq
import math
from dataclasses import dataclass, replace
from statistics import fmean, median_low

from gradwire.comm.algorithms.traffic import DEFAULT_LATENCY, bus_factor, ports_in_use
from gradwire.predict.replay_changes import (
    is_bucket,
    micro_batch,
    rebucketed,
    reduced_once,
    with_wire_type,
    without_ranks,
)
from gradwire.results.environment import Environment
from gradwire.results.job import Job, ReplayCall, ReplayStep

# What is left of a link's rate after the headers of Ethernet, IP and TCP. RDMA loses about as much.
PAYLOAD_SHARE = 1448 / 1514


@dataclass(frozen=True, kw_only=True)
class Change:
    """Holds what is to differ from the job as it was. None leaves a thing as it was."""

    hosts: int | None = None
    ranks_per_host: int | None = None
    link: float | None = None
    ports: int = 1
    # It is added to the latency that the job had.
    latency: float | None = None
    bucket_bytes: int | None = None
    wire_dtype: str | None = None
    accumulate: int | None = None
    # The period of diloco, which then takes the place of DDP.
    sync_every: int | None = None
    without: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Cluster:
    """Describes the hosts and the link. `wire` is a byte's seconds on it, or None if not known."""

    ranks: int
    hosts: int
    wire: float | None
    added_latency: float = 0


def _wire_seconds(link: float, ports: int, ranks_per_host: float) -> float:
    """Returns the seconds that one byte of payload takes on the ports that a host's ranks use."""
    return 1 / (PAYLOAD_SHARE * link * ports_in_use(ports, ranks_per_host))


def _simulate_step(step: ReplayStep, costs: list[float]) -> list[float]:
    """Returns each rank's seconds for a step, given the seconds that each of its calls takes."""
    # A rank's clock is its own work so far, plus its delay.
    delays, link_free = [rank.start for rank in step.ranks], 0.0
    needs: list[list[tuple[float, float]]] = [[] for _ in step.ranks]
    for index, cost in enumerate(costs):
        for slot, rank in enumerate(step.ranks):
            while needs[slot] and needs[slot][0][0] <= rank.launches[index]:
                needed, done = heapq.heappop(needs[slot])
                delays[slot] = max(delays[slot], done - needed)
            link_free = max(link_free, delays[slot] + rank.launches[index])
        link_free += cost
        for slot, rank in enumerate(step.ranks):
            heapq.heappush(needs[slot], (rank.waits[index], link_free))
    return [
        rank.seconds - rank.start + max([delay, *(done - needed for needed, done in own)])
        for rank, delay, own in zip(step.ranks, delays, needs, strict=True)
    ]


class Replay:
    """Holds a job's kept steps, and the hosts and the link that they ran on."""

    def __init__(self, job: Job, machine: Environment) -> None:
        """The job must have kept steps. Where its hosts are not known, it is taken to have one."""
        self._job, self.steps = job, job.replay
        self.hosts = min(job.host_count or 1, job.world_size)
        self.ranks_per_host = math.ceil(job.world_size / self.hosts)
        self.link, self.ports = machine.link if self.hosts > 1 else None, machine.link_ports
        # Emulated links with no rate limit are as fast as the cores are.
        wire = 0.0 if self.hosts == 1 or machine.emulated else None
        if self.link:
            wire = _wire_seconds(self.link, self.ports, self.ranks_per_host)
        self._was = _Cluster(job.world_size, self.hosts, wire)
        self.micro_batches = median_low(step.backward_passes for step in self.steps)
        # What the kept steps missed of the mean step, such as a rare evaluation.
        self._not_kept = job.step_seconds - fmean(step.seconds for step in self.steps)

    @property
    def link_is_unknown(self) -> bool:
        return self._was.wire is None

    def _bus_bytes(self, call: ReplayCall, ranks: int) -> float:
        # However many ranks share an all-gather, it gathers the same weights.
        shares = self._was.ranks if call.op in ("allgather", "gather", "scatter") else 1
        return call.bytes * shares * bus_factor(ranks, call.op) * (ranks > 1)

    def _crossing_bytes(self, call: ReplayCall, cluster: _Cluster) -> float:
        """Returns the bytes of a call that the busiest link carries in one direction."""
        if call.op == "alltoall":
            return call.bytes * cluster.ranks / cluster.hosts * (1 - 1 / cluster.hosts)
        by_host = "gradwire" in self._job.backend or call.role == "optimizer" or cluster.hosts == 1
        return self._bus_bytes(call, cluster.hosts if by_host else cluster.ranks)

    def _cost(self, call: ReplayCall, cluster: _Cluster) -> float:
        """Returns the seconds that a call takes on a cluster.

        A slower link matters once it is slower than what the job got. A faster link shortens only
        the time on the wire, and not the rest, such as copying.
        """
        was = self._was
        if cluster == was:
            return call.latency + call.sending
        if cluster.ranks == 1:
            return 0
        old_bytes = self._bus_bytes(call, was.ranks)
        growth = self._bus_bytes(call, cluster.ranks) / old_bytes if old_bytes else 1
        hops = math.log2(cluster.ranks) / math.log2(max(was.ranks, 2))
        on_old_link = call.latency * hops + call.sending * growth
        # The seconds that a byte spent on the old link, and will spend on the new one.
        measured = call.sending / (self._crossing_bytes(call, was) or math.inf)
        old_wire = measured if was.wire is None else min(measured, was.wire)
        new_wire = old_wire if cluster.wire is None else cluster.wire
        if self._job.on_gpu and was.wire and measured and cluster.hosts == was.hosts:
            new_wire *= old_wire / was.wire  # NCCL's trees send less than a ring would
        crossing = self._crossing_bytes(call, cluster)
        saved = (
            old_wire * (crossing or self._crossing_bytes(call, was) * growth) - new_wire * crossing
        )
        passes = 2 if call.op == "allreduce" else 1
        latency = cluster.added_latency * passes * math.ceil(math.log2(cluster.hosts))
        return max(on_old_link - max(saved, 0), new_wire * crossing) + latency

    def cluster_for(self, change: Change) -> _Cluster:
        """Returns the ranks, the hosts and the link after a change."""
        hosts, each = change.hosts or self.hosts, change.ranks_per_host or self.ranks_per_host
        is_same = (hosts, each) == (self.hosts, self.ranks_per_host)
        link, ports = (change.link, change.ports) if change.link else (self.link, self.ports)
        wire = _wire_seconds(link, ports, each) if link else self._was.wire
        latency = (
            DEFAULT_LATENCY * (self.hosts == 1 < hosts)
            if change.latency is None
            else change.latency
        )
        return _Cluster(self._was.ranks if is_same else hosts * each, hosts, wire, latency)

    def step_seconds(self, change: Change, communicates: bool = True) -> float:
        """Returns the mean time of a step after a change, or with collectives that take no time."""
        if change.sync_every:
            return self._diloco_seconds(change, change.sync_every, communicates)
        cluster, steps = self.cluster_for(change), self.steps

        def run(step: ReplayStep) -> list[float]:
            return _simulate_step(
                step, [self._cost(call, cluster) * communicates for call in step.calls]
            )

        if change.without:
            steps = [without_ranks(step, change.without) for step in steps]
        if change.bucket_bytes:
            steps = [rebucketed(step, change.bucket_bytes) for step in steps]
        if change.wire_dtype:
            steps = [with_wire_type(step, change.wire_dtype) for step in steps]
        more = 0.0
        if change.accumulate:
            added = change.accumulate / max(self.micro_batches, 1) - 1
            # Between reductions the ranks go at their own pace, so the slowest on average counts.
            by_rank = zip(*(run(micro_batch(step)) for step in steps), strict=False)
            more = added and added * max(map(fmean, by_rank))
            steps = [*map(reduced_once, steps)]
        return max(fmean(fmean(run(step)) for step in steps) + more + self._not_kept, 1e-9)

    def _diloco_seconds(self, change: Change, period: int, communicates: bool) -> float:
        """Returns the step of one host alone, with its share of an exposed outer step."""
        each = change.ranks_per_host or self.ranks_per_host
        alone = replace(change, hosts=1, ranks_per_host=each, wire_dtype=None, sync_every=None)
        steps, cluster = [*map(reduced_once, self.steps)], self.cluster_for(change)
        if change.wire_dtype:
            steps = [with_wire_type(step, change.wire_dtype) for step in steps]
        outer = fmean(sum(self._cost(c, cluster) for c in s.calls if is_bucket(c)) for s in steps)
        return self.step_seconds(alone, communicates) + communicates * outer / period

    @property
    def error(self) -> float:
        """Returns by what share a replay of the job as it was differs from its measured step."""
        return self.step_seconds(Change()) / self._job.step_seconds - 1


def can_replay(job: Job) -> bool:
    """Returns whether the job has kept steps, with times that are those of its work."""

    def is_whole(step: ReplayStep) -> bool:
        lengths = {len(times) for rank in step.ranks for times in (rank.launches, rank.waits)}
        return lengths == {len(step.calls)}

    has_times = bool(job.replay and job.step_seconds and not job.has_only_launch_times)
    return has_times and all(map(is_whole, job.replay))
