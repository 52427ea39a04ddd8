"""Reduce-scatters and all-gathers blocks of values, quantising only what crosses between hosts.

The blocks are dealt into equal parts, one for each rank that owns one. On every host one rank is a
part's proxy, which on the owner's host is the owner itself.

1. The ranks of a host sum each part exactly, on its proxy.
2. The proxies send their sums to the owner, quantised. The owner adds them up in float32.
3. The owner quantises the total, and sends it to the proxies.
4. The proxies pass it on to their hosts. All ranks decode the same bytes, and so get the same bits.

A proxy keeps what its rounding lost, and adds that to the next sum (error feedback). So each of h
equal hosts sends 2(h-1)/h quantised tensors, however many ranks it has.

The collectives are generators, which yield whenever they have started messages. So the caller can
keep several under way without a thread, as long as all ranks advance them in the same order.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from gradwire.comm.base import Comm, Finish
from gradwire.comm.quantization.codec import dequantize, empty_encoded, quantize_

# This tag differs from those of users and of the algorithms.
_TAG = 16380

Stages = Iterator[None]


class Rows(NamedTuple):
    """Holds a contiguous tensor, and how many of its rows go with each rank, in rank order."""

    tensor: Tensor
    counts: dict[int, int]

    def by_rank(self) -> dict[int, Tensor]:
        parts = self.tensor.split_with_sizes([*self.counts.values()]) if self.counts else ()
        return {rank: part for rank, part in zip(self.counts, parts, strict=True) if len(part)}


# Starts an all-to-all, given the rows to receive and those to send. All ranks must call it.
AllToAll = Callable[[Rows, Rows], Finish]


def all_to_all_on(comm: Comm) -> AllToAll:
    """Returns an all-to-all that is made of the sends and receives of `comm`."""

    def start(received: Rows, sent: Rows) -> Finish:
        sends, receives = sent.by_rank(), received.by_rank()
        if comm.rank in sends:
            receives.pop(comm.rank).copy_(sends.pop(comm.rank))
        handles = comm.exchange(
            [(part, rank) for rank, part in sends.items()],
            [(part, rank) for rank, part in receives.items()],
            _TAG,
        )

        def finish() -> None:
            for handle in handles:
                handle.wait()

        return finish

    return start


def advance(under_way: Iterable[Stages]) -> list[Stages]:
    """Runs the next stage of each collective, and returns those that have not ended."""
    return [each for each in under_way if next(each, True) is None]


def run_to_end(under_way: list[Stages]) -> None:
    """Runs the collectives stage by stage, so that some are on the link while one is encoded."""
    while under_way:
        under_way = advance(under_way)


def _started(finish: Finish) -> Stages:
    yield
    finish()


class QuantizedCollectives:
    """Runs the quantised reduce-scatter and all-gather, in the steps listed above."""

    def __init__(
        self, all_to_all: AllToAll, rank: int, hosts: list[list[int]], bits: int, owners: int = 0
    ) -> None:
        """Takes the ranks of each host. The first `owners` ranks own a part, by default all."""
        if len(hosts) == 1:  # nothing would be quantised, so each rank stands for a host
            hosts = [[each] for each in hosts[0]]
        self._all_to_all, self.bits, self.size = all_to_all, bits, sum(map(len, hosts))
        local = next(host for host in hosts if rank in host)
        places = {each: place for host in hosts for place, each in enumerate(host)}
        owned = range(owners or self.size)
        # The parts that each rank of this host is the proxy of, with its own first.
        parts = {each: [each] * (each in owned) for each in local}
        for owner in sorted({*owned} - {*local}):
            parts[local[places[owner] % len(local)]].append(owner)
        # The owners, in the order in which tensors hold their parts.
        self.owners = [owner for each in parts.values() for owner in each]
        # Where this rank's parts are among those.
        first = sum(len(parts[each]) for each in local if each < rank)
        self.proxied = slice(first, first + len(parts[rank]))
        self._own = int(rank in owned)
        self.has_shared_hosts = len(hosts) < self.size
        self._by_proxy = {each: len(parts[each]) for each in local}
        self._by_neighbour = dict.fromkeys(local, len(parts[rank]))
        self._remote_owners = dict.fromkeys(parts[rank][self._own :], 1)
        proxies = [host[places[rank] % len(host)] for host in hosts if host is not local]
        self._proxies = dict.fromkeys(sorted(proxies) * self._own, 1)

    def reduce_scatter(self, parts: Tensor, errors: Tensor) -> Stages:
        """Sums `parts` over all ranks, and adds the owner's part to its `errors[0]`.

        `parts` has the shape (owners, blocks, BLOCK). `errors` has a row for each proxied part.
        """
        if self.has_shared_hosts:
            addends = parts.new_empty(len(self._by_neighbour), *errors.shape)
            into = Rows(addends.flatten(0, 1), self._by_neighbour)
            yield from _started(self._all_to_all(into, Rows(parts, self._by_proxy)))
            for addend in addends:
                errors.add_(addend)
            del addends, addend, into
        else:
            errors.add_(parts)
        del parts  # the next collective can then use its memory, which is still in the cache
        sent = Rows(quantize_(errors[self._own :], self.bits), self._remote_owners)
        received = empty_encoded(errors, self.bits, len(self._proxies))
        yield from _started(self._all_to_all(Rows(received, self._proxies), sent))
        for encoded in received:
            dequantize(encoded, errors[0], self.bits, add=True)

    def all_gather(self, errors: Tensor) -> Generator[None, None, Tensor]:
        """Quantises the totals that `reduce_scatter` left, and returns all of them, encoded."""
        total, encoded = quantize_(errors[: self._own], self.bits), empty_encoded(errors, self.bits)
        encoded[: self._own] = total
        sent = Rows(total.repeat(len(self._proxies), 1, 1), self._proxies)
        yield from _started(self._all_to_all(Rows(encoded[self._own :], self._remote_owners), sent))
        if not self.has_shared_hosts:
            return encoded
        whole = empty_encoded(errors, self.bits, len(self.owners))
        sent = Rows(encoded.repeat(len(self._by_neighbour), 1, 1), self._by_neighbour)
        yield from _started(self._all_to_all(Rows(whole, self._by_proxy), sent))
        return whole
