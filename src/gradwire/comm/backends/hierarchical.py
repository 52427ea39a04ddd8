"""The `gradwire` backend on several hosts: the engine inside each, and Gloo between them.

In every collective, a byte crosses to a host once, however many ranks are there.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import tree
from gradwire.comm.backends.gloo import Gloo
from gradwire.comm.backends.library import LibraryComm, wide_type
from gradwire.comm.backends.messages import algorithm_for
from gradwire.comm.base import Comm, Finish, Handle, Op
from gradwire.comm.forking import protect_from_children
from gradwire.comm.group import Group, host_of
from gradwire.comm.run_steps import COMBINE, run_steps
from gradwire.comm.tensors import flat_view, shares_of
from gradwire.comm.two_level import TwoLevel
from gradwire.errors import RankError

if TYPE_CHECKING:
    from gradwire.comm.backends.engine import Engine

# Apart from users' tags and from the algorithms'.
_TAG = 16383
# For collectives that are finished later, so that no other call can take their messages.
_STARTED_TAG = 16382
# A broadcast moves in pieces, so that a host passes one on while the next arrives.
_PIECE_BYTES = 4 * 2**20


class HierarchicalComm(LibraryComm):
    def __init__(self, group: Group, engine: "Engine", hosts: list[list[int]]) -> None:
        super().__init__(group)
        self._engine, self._hosts = engine, hosts
        self._host = hosts[host_of(hosts, self.rank)]
        self._strangers = [rank for rank in range(self.size) if rank not in self._host]
        # On every other host, one rank deals with this one's share.
        self._agents = [
            host[(self.rank - sum(rank < self.rank for rank in host)) % len(host)]
            for host in hosts
            if host is not self._host
        ]
        self._gloo = Gloo(group.with_prefix("gloo"))
        self.set_timeout(group.timeout)
        # Why this rank gave up, if it has.
        self.failure: RankError | None = None
        self.forked = False
        protect_from_children(self)

    def after_fork(self) -> None:
        """Marks a forked child's copy. The engine and Gloo refuse its calls themselves."""
        self.forked = True

    def path(self, dtype: torch.dtype) -> str:
        return f"{self._engine.path(dtype)}; between hosts, Gloo's {self._gloo.path(torch.uint8)}"

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        return self._engine.allocate(count, dtype)

    def barrier(self) -> None:
        self._gloo.barrier()
        self._engine.barrier()  # Gloo lets ranks go up to milliseconds apart

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        # A neighbour may only be waiting for another host, and then it knows better who is late.
        self._engine.set_timeout(seconds + 1)
        self._gloo.set_timeout(seconds)

    def set_beside_compute(self, beside: bool) -> None:
        self._engine.set_beside_compute(beside)

    def abort(self, error: RankError) -> None:
        """Ends the group. Any thread may call it.

        A call that this rank is blocked in raises an error with the same text.
        """
        if self.failure is None and not self.forked:
            self.failure = error
            self._engine.abort(error)
            self._gloo.abort(error)

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        self.all_reduce_as(flat_view(tensor), op, None)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        between = algorithm_for(flat.nbytes)
        TwoLevel(self, self._hosts, self._engine, between).all_reduce(flat, op, wire)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        envoys = [root if root in host else host[0] for host in self._hosts]
        place, first = host_of(self._hosts, self.rank), host_of(self._hosts, root)
        for piece in flat_view(tensor).split(_PIECE_BYTES // tensor.itemsize):
            if self.rank == envoys[place]:
                run_steps(self, envoys, tree(place, len(envoys), len(piece), first), piece, "sum")
            self._engine.broadcast(piece, self._host.index(envoys[place]))

    def _clients(self) -> list[int]:
        """The ranks of other hosts for which this one is the agent here."""
        return self._strangers[self._engine.rank :: len(self._host)]

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._all_gather_parts(shares_of(whole, self.size), share)

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        self._gather(parts, share, _TAG)()

    def start_gathering(self, parts: list[Tensor]) -> Finish:
        return self._gather(parts, parts[self.rank], _STARTED_TAG)

    def _gather(self, parts: list[Tensor], share: Tensor, tag: int) -> Finish:
        """Each share goes to its agents, and they pass it on inside their hosts."""
        arrivals = {rank: self.irecv(parts[rank], rank, tag) for rank in self._clients()}
        sends = [self.isend(share, agent, tag) for agent in self._agents]

        def finish() -> None:
            self._engine.all_gather_parts([parts[rank] for rank in self._host], share)
            for index, rank in enumerate(self._strangers):
                if rank in arrivals:
                    arrivals[rank].wait()
                self._engine.broadcast(parts[rank], index % len(self._host))
            for send in sends:
                send.wait()

        return finish

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        self._scatter(flat_view(share), shares_of(whole, self.size), op, _TAG, lane=-1)()

    def start_averaging(self, share: Tensor, parts: list[Tensor], lane: int) -> Finish:
        if wide_type(share.dtype) != share.dtype:  # the sum has to travel in a wider type
            return super().start_averaging(share, parts, lane)
        summed = self._scatter(share, parts, "sum", _STARTED_TAG, lane)

        def finish() -> None:
            summed()
            share.div_(self.size)

        return finish

    def _scatter(self, own: Tensor, parts: list[Tensor], op: Op, tag: int, lane: int) -> Finish:
        """A host reduces each share onto its agent, which sends that to the share's owner."""
        local = len(self._host)
        batches = range(0, len(self._strangers), local)
        rows = len(self._agents) + len(batches)
        room = shares_of(self.scratch(("partial sums", lane), rows * len(own), own.dtype), rows)
        arriving = [self.irecv(room[i], agent, tag) for i, agent in enumerate(self._agents)]
        sends = []
        for start, partial in zip(batches, room[len(arriving) :], strict=True):
            owners = self._strangers[start : start + local]
            padded = [parts[rank] for rank in owners + owners[:1] * (local - len(owners))]
            self._engine.reduce_scatter_parts(partial, padded, op)
            if self._engine.rank < len(owners):
                sends.append(self.isend(partial, owners[self._engine.rank], tag))
        self._engine.reduce_scatter_parts(own, [parts[rank] for rank in self._host], op)

        def finish() -> None:
            for handle, partial in zip(arriving, room, strict=False):
                handle.wait()
                COMBINE[op](own, partial, out=own)
            for send in sends:
                send.wait()

        return finish

    def _route(self, peer: int) -> tuple[Comm, int]:
        return (self._engine, self._host.index(peer)) if peer in self._host else (self._gloo, peer)

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        comm, peer = self._route(peer)
        return comm.isend(tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        comm, peer = self._route(peer)
        return comm.irecv(tensor, peer, tag)

    def pulls_from(self, peer: int) -> bool:
        comm, peer = self._route(peer)
        return comm.pulls_from(peer)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        comm, peer = self._route(peer)
        comm.add_from(pieces, peer, tag)

    def close(self) -> None:
        self._engine.close()
        self._gloo.close()
