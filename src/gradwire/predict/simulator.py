"""Simulates one training step: the backward pass fills buckets, and the link carries them.

The buckets fill in order, and the link carries one at a time. For each bucket, take the time at
which it is full, and add the time to send it and all later ones. The latest of these is when the
last bucket arrives.
"""

import heapq
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradwire.comm.algorithms.traffic import bus_factor, crossing_factor, fsdp_all_reduces
from gradwire.comm.wire import QUANTIZED_BITS, wire_bytes
from gradwire.training.buckets import assign_buckets
from gradwire.training.plan import Plan
from gradwire.training.shards import LANES, SHARD_BYTES, length_of, split_shards
from gradwire.training.strategies.registry import POWERSGD_RANK, STRATEGIES
from gradwire.training.strategies.spec import StrategySpec

# The backward pass does two multiplications for each one of the forward pass.
BACKWARD_SHARE = 2 / 3
# More shards than this change nothing but the time that the answer takes.
_MOST_SHARDS = 2000

Array = NDArray[np.float64]


class Buckets(NamedTuple):
    """Holds the size of each bucket, and when it is ready to be sent."""

    bytes: Array
    # The share of the backward pass that is over when each is full.
    ready: Array


@dataclass(frozen=True)
class Model:
    """Describes a model's gradients, and groups them as each strategy does."""

    # The shapes of the tensors, in forward order.
    shapes: list[tuple[int, ...]]
    # The bytes of an element.
    width: int
    bucket_bytes: int | None
    wire_dtype: str | None
    sync_every: int = Plan.sync_every

    @cached_property
    def counts(self) -> list[int]:
        """Returns the number of elements in each tensor."""
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def bytes(self) -> int:
        return sum(self.counts) * self.width

    def wire_of(self, strategy: StrategySpec) -> str | None:
        """Returns the wire type that the strategy uses."""
        return self.wire_dtype if "wire_dtype" in strategy.options else None

    @cached_property
    def low_rank_bytes(self) -> float:
        """Returns what PowerSGD sends: two factors of each matrix, if that halves its size."""
        sides = [(shape[0], math.prod(shape[1:])) for shape in self.shapes if len(shape) > 1]
        if not sides:  # only the sizes are known, so the matrices are taken to be square
            sides = [(math.isqrt(count),) * 2 for count in self.counts]
        factors = [(n * m, (n + m) * min(n, m, POWERSGD_RANK)) for n, m in sides]
        saved = sum(whole - sent for whole, sent in factors if 2 * sent < whole)
        return self.bytes - saved * self.width

    @cached_property
    def _ready(self) -> Array:
        """Returns the share of the backward pass that is over when each gradient is ready.

        A matrix's work follows its size. Convolutions all cost about the same, as their images
        shrink while their weights grow.
        """
        kernels = np.array([len(shape) > 2 for shape in self.shapes])
        convolves = kernels.sum() > sum(len(shape) == 2 for shape in self.shapes)
        work = np.array(kernels if convolves else self.counts, dtype=float)
        done: Array = np.cumsum(work[::-1])[::-1] / work.sum()
        return done

    @cached_property
    def buckets(self) -> Buckets:
        """Returns DDP's buckets, in the order in which they fill."""
        sizes = [count * self.width for count in self.counts]
        found = assign_buckets(sizes, self.bucket_bytes)
        lengths = [sum(sizes[index] for index in bucket) for bucket in found]
        return Buckets(np.array(lengths, dtype=float), self._ready[[*map(min, found)]])

    @cached_property
    def shards(self) -> Buckets:
        """Returns the parameter server's shards, in the order in which they fill."""
        size = SHARD_BYTES if self.bucket_bytes is None else self.bucket_bytes
        size = max(size, self.bytes // _MOST_SHARDS)
        found = [own for (own,) in split_shards(dict(enumerate(self.counts)), self.width, 1, size)]
        lengths = np.array([length_of(own) * self.width for own in found], dtype=float)
        ready = self._ready[[min(piece.tensor for piece in own) for own in found]]
        order = np.argsort(ready, kind="stable")
        return Buckets(lengths[order], ready[order])

    def owned_bytes(self, ranks: int) -> Array:
        """Returns each rank's bytes under ZeroRedundancyOptimizer, which keeps tensors whole."""
        loads = [(0, rank) for rank in range(min(ranks, len(self.counts)))]
        for count in sorted(self.counts, reverse=True):
            heapq.heapreplace(loads, (loads[0][0] + count, loads[0][1]))
        by_rank = sorted(loads, key=lambda each: each[1])
        return np.array([load * self.width for load, _ in by_rank], dtype=float)

    def optimizer_share(self, strategy: StrategySpec, cluster: "Cluster") -> float:
        """Returns the largest share of the optimizer's state and work that any rank has."""
        in_host = strategy.shards == "everything in a host"
        ranks = cluster.ranks_per_host if in_host else cluster.ranks
        if strategy.shards == "optimizer by tensor":
            return float(self.owned_bytes(ranks).max()) / self.bytes
        return 1 if strategy.shards == "nothing" else 1 / ranks

    def state_bytes(self, strategy: StrategySpec, cluster: "Cluster") -> int:
        """Returns the bytes of weights, gradients and Adam's two moments on one rank.

        16-bit weights have a float32 master copy too, and lossy options have state of their own.
        """
        share = self.optimizer_share(strategy, cluster)
        plain = 2 * self.width * (share if strategy.shards.startswith("everything") else 1)
        optimizer = 12 if self.width == 2 else 2 * self.width
        # The shared weights, their momentum, and the outer gradient before and after averaging.
        lossy: float = 4 * max(self.width, 4) * strategy.has_outer_optimizer
        if self.wire_of(strategy) in QUANTIZED_BITS and cluster.ranks > 1:
            lossy += 4 / (cluster.ranks_per_host if cluster.hosts > 1 else 1)
        lossy += self.width * (strategy.traffic == "low rank")
        return round(sum(self.counts) * (plain + optimizer * share + lossy))


class Work(NamedTuple):
    """Holds the seconds of a rank's own work. `compute` and `data` are for one micro-batch."""

    compute: float = 0
    optimizer: float = 0
    data: float = 0
    accumulate: int = 1

    @property
    def alone(self) -> float:
        """Returns a step's seconds with no communication."""
        return self.accumulate * (self.data + self.compute) + self.optimizer


class Cluster(NamedTuple):
    """Describes the hosts to simulate, and how fast they communicate."""

    hosts: int
    ranks_per_host: int
    backend: str
    # The rate that a link delivers, and the bus bandwidth inside a host, in bytes a second.
    rate: float
    host_rate: float
    latency: float

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    def seconds(self, sizes: Array, crossing: float, passes: float) -> Array:
        """Returns the time of a collective of each size, which sends `crossing` times that size.

        A reduce-scatter or an all-gather is one of `passes`, and an all-reduce is two.
        """
        within = passes * bus_factor(self.ranks_per_host) / 2 / self.host_rate
        hops = passes * math.ceil(math.log2(self.hosts))
        # The work inside the hosts goes on while the link is busy.
        return sizes * max(crossing / self.rate, within) + hops * self.latency


class Step(NamedTuple):
    """Holds the simulated time of a step."""

    seconds: float
    # The seconds of all communication, and of the part that the step waits for.
    transfer: float
    exposed: float


def _exposed_seconds(ready: Array, costs: Array) -> float:
    """Returns when the last bucket has arrived. The backward pass ends at time 0."""
    return float(np.max(ready + np.cumsum(costs[::-1])[::-1]))


def _simulate_fsdp(model: Model, work: Work, cluster: Cluster) -> Step:
    """Simulates FSDP, which gathers the weights twice and scatters the gradients once.

    It does so for each micro-batch, and on GPUs it prefetches one unit ahead.
    """
    sizes, ready = model.buckets
    each = cluster.seconds(sizes, crossing_factor("fsdp", "", cluster.ranks, cluster.hosts) / 2, 1)
    own = work.alone - work.optimizer * (1 - 1 / cluster.ranks)
    transfer = 2 * fsdp_all_reduces(cluster.backend) * work.accumulate * float(each.sum())
    if cluster.backend == "gloo":  # FSDP overlaps only through GPU streams
        return Step(own + transfer, transfer, transfer)
    backward = work.compute * BACKWARD_SHARE
    # With time reversed, gathering ahead of the forward pass is like sending behind a backward one.
    forward_wait = _exposed_seconds((ready - 1) * (work.compute - backward), each)
    backward_wait = max(
        each[0] + _exposed_seconds((ready - 1) * backward, each), 2 * each.sum() - backward
    )
    exposed = work.accumulate * (forward_wait + float(backward_wait))
    return Step(own + exposed, transfer, exposed)


def _simulate_hsdp(model: Model, work: Work, cluster: Cluster) -> Step:
    """Simulates hybrid sharding: FSDP inside each host, and one all-reduce a step between them."""
    inside = _simulate_fsdp(model, work, cluster._replace(hosts=1))
    sizes, ready = model.buckets
    # Each rank of a host all-reduces its own shard, so the link carries the whole model once.
    costs = cluster._replace(ranks_per_host=1).seconds(sizes, bus_factor(cluster.hosts), 2)
    hidden_behind = 0 if cluster.backend == "gloo" else work.compute * BACKWARD_SHARE
    exposed = _exposed_seconds((ready - 1) * hidden_behind, costs)
    return Step(
        inside.seconds + exposed, inside.transfer + float(costs.sum()), inside.exposed + exposed
    )


def _broadcast_seconds(model: Model, cluster: Cluster) -> float:
    """Returns the seconds in which all ranks broadcast the weights that they have updated."""
    owned, each = model.owned_bytes(cluster.ranks), cluster.ranks_per_host
    by_host = np.bincount(np.arange(len(owned)) // each, owned, cluster.hosts)
    busiest = max(by_host.max(), model.bytes - by_host.min()) if cluster.hosts > 1 else 0
    # Gloo's tree knows nothing of hosts, and sends a copy to every rank of each.
    copies = each if cluster.backend == "gloo" else 1
    sizes = np.array([float(model.bytes)])
    return float(cluster.seconds(sizes, copies * busiest / model.bytes, 1)[0])


def _simulate_diloco(strategy: StrategySpec, model: Model, work: Work, cluster: Cluster) -> Step:
    """Simulates the mean step of a period: all-reduce in each host, and one exposed outer step."""
    worker_ranks = cluster.ranks_per_host if cluster.hosts > 1 else 1
    worker = cluster._replace(hosts=1, ranks_per_host=worker_ranks)
    inner = simulate(replace(STRATEGIES["allreduce"], options=()), model, work, worker)
    wire = model.wire_of(strategy)
    backend = "gradwire" if wire in QUANTIZED_BITS else cluster.backend
    crossing = crossing_factor(strategy.traffic, backend, cluster.ranks, cluster.hosts)
    size = np.array([sum(model.counts) * wire_bytes(wire, max(model.width, 4))], dtype=float)
    outer = float(cluster.seconds(size, crossing, 2)[0]) / model.sync_every
    return Step(*(each + outer for each in inner))


def simulate(strategy: StrategySpec, model: Model, work: Work, cluster: Cluster) -> Step:
    """Returns the time of one step, and of its communication, under a strategy."""
    if cluster.ranks == 1:
        return Step(work.alone, 0, 0)
    if strategy.traffic == "fsdp":
        return _simulate_fsdp(model, work, cluster)
    if strategy.traffic == "hsdp":
        return _simulate_hsdp(model, work, cluster)
    if strategy.has_outer_optimizer:
        return _simulate_diloco(strategy, model, work, cluster)
    # On GPUs, shards are packed like buckets.
    has_own_shards = strategy.traffic == "sharded" and cluster.backend != "nccl"
    sizes, ready = model.shards if has_own_shards else model.buckets
    wire = model.wire_of(strategy)
    wire_ratio = wire_bytes(wire, model.width) / model.width
    crossing = crossing_factor(strategy.traffic, cluster.backend, cluster.ranks, cluster.hosts)
    if wire in QUANTIZED_BITS and strategy.traffic != "sharded":  # each host sums its own first
        crossing = crossing_factor(strategy.traffic, "gradwire", cluster.hosts, cluster.hosts)
    if strategy.traffic == "low rank":
        wire_ratio = model.low_rank_bytes / model.bytes
    # The time to distribute the updated weights, which nothing overlaps.
    weights_seconds = 0.0
    if strategy.traffic == "central":  # one rank moves what a ring spreads over all
        cluster = cluster._replace(host_rate=cluster.host_rate / cluster.ranks_per_host)
    if strategy.traffic == "sharded":
        cluster = cluster._replace(latency=cluster.latency / min(LANES, len(sizes)))
        costs = cluster.seconds(sizes * wire_ratio, crossing / 2, 1)
        weights_seconds = float(cluster.seconds(sizes, crossing / 2, 1).sum())
    else:
        costs = cluster.seconds(sizes * wire_ratio, crossing, 2)
    if strategy.traffic == "allreduce+broadcast":
        weights_seconds = _broadcast_seconds(model, cluster)
    # Inside one host the engine works in place, on the cores that would otherwise compute.
    overlaps = strategy.overlaps and (cluster.hosts > 1 or cluster.backend != "gradwire")
    exposed = (
        _exposed_seconds((ready - 1) * work.compute * BACKWARD_SHARE * overlaps, costs)
        + weights_seconds
    )
    own = work.alone - work.optimizer * (1 - model.optimizer_share(strategy, cluster))
    return Step(own + exposed, float(costs.sum()) + weights_seconds, exposed)
