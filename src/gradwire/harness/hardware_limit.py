"""Measures the hardware limit: the time that memory or the network needs for a case's bytes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import cut
from gradwire.comm.algorithms.traffic import ports_in_use
from gradwire.comm.connect import core_missing
from gradwire.comm.sockets import Sockets
from gradwire.harness.cases import Case, PoolFactory, on_pool
from gradwire.harness.timing import Call, Operation, RankSamples, common_barrier, time_operation
from gradwire.launch.config import LaunchConfig
from gradwire.launch.rank import Rank
from gradwire.launch.topology import Topology
from gradwire.results.schema import Interval, Measurement
from gradwire.units import format_rate

# One stream cannot fill a fast link, and several only get in each other's way on a slow one.
STREAMS = (1, 4)


def _invert_in_torch(tensor: Tensor) -> None:
    """Inverts the tensor's bits. Unlike the C++ kernels, this uses all of the rank's threads."""
    tensor.view(torch.uint8).bitwise_not_()


def limit_kernels() -> list[Callable[[Tensor], None]]:
    """Returns functions that read and rewrite a tensor once, by inverting its bits.

    The fastest of them gives the limit inside a host. Which that is depends on the machine and the
    size.
    """
    if core_missing():
        return [_invert_in_torch]
    from gradwire._core import REWRITE_KERNELS, rewrite

    def native(kernel: int) -> Callable[[Tensor], None]:
        return lambda tensor: rewrite(kernel, tensor.data_ptr(), tensor.nbytes)

    return [*map(native, range(REWRITE_KERNELS)), _invert_in_torch]


def reading_kernel() -> Callable[[Tensor], object]:
    """Returns a function that reads a tensor once, and writes nothing."""
    if core_missing():
        return lambda tensor: tensor.view(torch.uint8).amax()
    from gradwire._core import scan

    return lambda tensor: scan(tensor.data_ptr(), tensor.nbytes)


def limit_ending(rank: Rank, crowded: bool) -> list[Call]:
    """Returns the calls that end a sample of the limit: a barrier if ranks share cores, or none.

    Without it, ranks that take turns on a core would each time only their own turn.
    """
    barrier = common_barrier(rank)
    return [(lambda _: barrier(), None)] if crowded else []


def sockets_of(rank: Rank) -> Sockets:
    """Returns the rank's plain TCP sockets to its peers, which it makes on first use."""
    return rank.cached("sockets", lambda: Sockets(rank.group.with_prefix("sockets")))


class SocketStreams(Operation):
    """Sends plain bytes to rank `to` while it receives from rank `source`. Either may be None."""

    def __init__(
        self, rank: Rank, to: int | None, source: int | None, nbytes: int, streams: int, calls: int
    ) -> None:
        sockets = sockets_of(rank)
        self.path = f"TCP, {streams} per pair"
        self._calls = calls
        self._threads = rank.cached("streams", lambda: ThreadPoolExecutor(2 * max(STREAMS)))
        self._jobs = []
        for stream in range(streams):
            start, stop = cut(nbytes, streams, stream)
            for move, peer in ((sockets.send, to), (sockets.receive, source)):
                if peer is not None:
                    sockets.to(peer, stream)
                    self._jobs.append((move, peer, stop - start, stream))

    def _transfer(self, _: None) -> None:
        others = [self._threads.submit(*job) for job in self._jobs[1:]]
        for move, *arguments in self._jobs[:1]:
            move(*arguments)
        for each in others:
            each.result()

    def calls(self) -> list[Call]:
        return [(self._transfer, None)] * self._calls


def sample_link_limit(
    rank: Rank, senders: list[int], nbytes: int, streams: int, calls: int, first: int, count: int
) -> RankSamples:
    """Times the limit between hosts: each of `senders` passes `nbytes` to the next, all at once.

    There is one sender on each host. The last does not send to the first, so that two hosts show
    the best that a link can do: traffic in one direction only.
    """
    chain: list[int | None] = [None, *senders, None]
    source = to = None
    if rank.group.rank in chain:
        place = chain.index(rank.group.rank)
        source, to = chain[place - 1], chain[place + 1]
    return time_operation(
        rank, SocketStreams(rank, to, source, nbytes, streams, calls), first, count
    )


def link_limit(
    row: Measurement, main_pool: PoolFactory, launch: LaunchConfig, topology: Topology, nbytes: int
) -> list[Case]:
    """Returns the limit's case, in which each of the row's hosts sends `nbytes`.

    With `--link` its time is computed, and otherwise it is measured with sockets. The list is empty
    where GPUs or RDMA could be faster than sockets.
    """
    if launch.link:
        link = launch.link * ports_in_use(launch.link_ports, row.ranks / row.hosts)
        row.seconds = Interval(*[nbytes / link] * 3)
        row.path = f"computed from a link of {format_rate(link)}"
        return [Case(row, main_pool, [])]
    faster_than_sockets = launch.device != "cpu" or any(
        facts.rdma_ports for facts in topology.ranks
    )
    if faster_than_sockets and not launch.emulated:
        return []
    senders, calls = [host[0].rank for host in topology.hosts[: row.hosts]], row.calls_per_sample
    variants = [on_pool(sample_link_limit, senders, nbytes, n, calls) for n in STREAMS]
    return [Case(row, main_pool, variants)]
