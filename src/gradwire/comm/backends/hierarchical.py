"""Implements the `gradwire` backend on several hosts: the engine inside each, and TCP between.

In every collective, a byte crosses to a host once, however many ranks are there.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import tree_broadcast
from gradwire.comm.backends.gloo import Gloo
from gradwire.comm.backends.library import LibraryComm, wide_type
from gradwire.comm.backends.messages import algorithm_for
from gradwire.comm.base import Comm, Finish, Handle, Op
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group, host_of
from gradwire.comm.run_steps import COMBINE, run_steps
from gradwire.comm.tensors import flat_view, split_evenly
from gradwire.comm.two_level import TwoLevelAllReduce
from gradwire.errors import MismatchError, RankError

if TYPE_CHECKING:  # the engine needs the C++ core, which may be missing
    from gradwire.comm.backends.engine import Engine
    from gradwire.comm.backends.tcp_mesh import TcpMesh

# This tag differs from those of users and of the algorithms.
_TAG = 16383
# Collectives that are finished later have their own tag, so that no other call takes their
# messages.
_STARTED_TAG = 16382
_CALL_BYTES = 128
# A broadcast moves in pieces, so that a host passes one on while the next arrives.
_PIECE_BYTES = 4 * 2**20


class HierarchicalComm(LibraryComm):
    """Combines this host's engine with the TCP mesh or with Gloo, which reach the other hosts.

    In an all-gather or a reduce-scatter, each rank has one proxy on every other host. The proxy
    receives that rank's share for its whole host, or sends it the host's partial sum.
    """

    def __init__(
        self, group: Group, engine: "Engine", hosts: list[list[int]], between: "TcpMesh | Gloo"
    ) -> None:
        super().__init__(group)
        self._engine, self._hosts = engine, hosts
        self._local_ranks = hosts[host_of(hosts, self.rank)]
        self._remote_ranks = [rank for rank in range(self.size) if rank not in self._local_ranks]
        # This rank's proxy on each of the other hosts.
        self._proxies = [
            host[(self.rank - sum(rank < self.rank for rank in host)) % len(host)]
            for host in hosts
            if host is not self._local_ranks
        ]
        self._between, self._name_of = between, group.name_of
        # With one rank on each host, the core runs a whole all-reduce by itself.
        self._mesh = None if isinstance(between, Gloo) or len(hosts) < self.size else between
        self.set_timeout(group.timeout)
        # Why this rank aborted, if it has.
        self.failure: RankError | None = None
        self.forked = False
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self.forked = True

    def _refuse_forked_child(self) -> None:
        """Raises before any tensor operation, since the fork may have copied a held lock."""
        if self.forked:
            raise forked_child_error()

    def path(self, dtype: torch.dtype) -> str:
        owner = "Gloo's " * isinstance(self._between, Gloo)
        return (
            f"{self._engine.path(dtype)}; between hosts, {owner}{self._between.path(torch.uint8)}"
        )

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        return self._engine.allocate(count, dtype)

    def barrier(self) -> None:
        self.require_same_call("barrier")
        self._engine.barrier()  # the other hosts' answers come up to milliseconds apart

    def require_same_call(self, call: str) -> None:
        """Raises MismatchError on all ranks, unless all describe their call by the same text."""
        self._refuse_forked_child()
        if not (self._mesh and self._mesh.agree(call)):
            self._compare_calls(call)

    def _compare_calls(self, call: str) -> None:
        """Gathers all ranks' descriptions, and raises with the first that differs from `call`."""
        own = torch.frombuffer(bytearray(call.encode().ljust(_CALL_BYTES)), dtype=torch.uint8)
        calls = torch.empty(self.size, _CALL_BYTES, dtype=torch.uint8)
        self.all_gather(calls, own)
        for rank, row in enumerate(calls.numpy()):
            if (theirs := row.tobytes().decode().rstrip()) != call:
                raise MismatchError(
                    f"the ranks disagree: rank {self._name_of(self.rank)} called {call} but rank "
                    f"{self._name_of(rank)} called {theirs}; every rank must make the same calls "
                    "in the same order"
                )

    def checks_all_reduce(self, tensor: Tensor, op: Op) -> bool:
        """Returns whether this all-reduce includes `require_same_call`, in its first message."""
        return self._mesh is not None and op != "avg" and self._mesh.can_reduce(tensor)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        # The engine waits longer than the network. A late rank of this host may only be waiting for
        # another host, and then its own timeout names the rank that is really late.
        self._engine.set_timeout(seconds + 1)
        self._between.set_timeout(seconds)

    def set_in_background(self, beside: bool) -> None:
        self._engine.set_in_background(beside)
        if not isinstance(self._between, Gloo):
            self._between.set_in_background(beside)

    def abort(self, error: RankError) -> None:
        """Ends the group. Any thread may call it.

        A call that this rank is blocked in raises an error with the same text.
        """
        if self.failure is None and not self.forked:
            self.failure = error
            self._engine.abort(error)
            self._between.abort(error)

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        self._refuse_forked_child()
        if not (self._mesh and self._mesh.can_reduce(tensor)):
            self._all_reduce_in_two_levels(flat_view(tensor), op, None)
            return
        call = f"all_reduce({tensor.numel()} x {str(tensor.dtype).removeprefix('torch.')}, {op})"
        if not self._mesh.all_reduce_if_agreed(call, tensor, op):
            self._compare_calls(call)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        if wire is None:
            self._library_all_reduce(flat, op)
        else:
            self._all_reduce_in_two_levels(flat, op, wire)

    def _all_reduce_in_two_levels(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        between = algorithm_for(flat.nbytes)
        TwoLevelAllReduce(self, self._hosts, self._engine, between).all_reduce(flat, op, wire)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._refuse_forked_child()
        leaders = [root if root in host else host[0] for host in self._hosts]
        host_index, root_host = host_of(self._hosts, self.rank), host_of(self._hosts, root)
        for piece in flat_view(tensor).split(_PIECE_BYTES // tensor.itemsize):
            if self.rank == leaders[host_index]:
                steps = tree_broadcast(host_index, len(leaders), len(piece), root_host)
                run_steps(self, leaders, steps, piece, "sum")
            self._engine.broadcast(piece, self._local_ranks.index(leaders[host_index]))

    def _proxied_ranks(self) -> list[int]:
        """Returns the ranks of other hosts whose proxy on this host is this rank."""
        return self._remote_ranks[self._engine.rank :: len(self._local_ranks)]

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._refuse_forked_child()
        self._all_gather_parts(split_evenly(whole, self.size), share)

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        self._start_gather(parts, share, _TAG)()

    def start_gathering(self, parts: list[Tensor]) -> Finish:
        return self._start_gather(parts, parts[self.rank], _STARTED_TAG)

    def _start_gather(self, parts: list[Tensor], share: Tensor, tag: int) -> Finish:
        """Sends each share to its proxies, which broadcast it on their hosts when finishing."""
        arrivals = {rank: self.irecv(parts[rank], rank, tag) for rank in self._proxied_ranks()}
        sends = [self.isend(share, proxy, tag) for proxy in self._proxies]

        def finish() -> None:
            self._engine.all_gather_parts([parts[rank] for rank in self._local_ranks], share)
            for index, rank in enumerate(self._remote_ranks):
                if rank in arrivals:
                    arrivals[rank].wait()
                self._engine.broadcast(parts[rank], index % len(self._local_ranks))
            for send in sends:
                send.wait()

        return finish

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        self._refuse_forked_child()
        self._start_scatter(flat_view(share), split_evenly(whole, self.size), op, _TAG, -1)()

    def start_averaging(self, share: Tensor, parts: list[Tensor], slot: int) -> Finish:
        if wide_type(share.dtype) != share.dtype:  # the sum has to travel in a wider type
            return super().start_averaging(share, parts, slot)
        finish_sum = self._start_scatter(share, parts, "sum", _STARTED_TAG, slot)

        def finish() -> None:
            finish_sum()
            share.div_(self.size)

        return finish

    def _start_scatter(
        self, own: Tensor, parts: list[Tensor], op: Op, tag: int, slot: int
    ) -> Finish:
        """Reduces each share onto its proxy on this host, which sends it to the share's owner."""
        local_size = len(self._local_ranks)
        batches = range(0, len(self._remote_ranks), local_size)
        rows = len(self._proxies) + len(batches)
        scratch = self.scratch(("partial sums", slot), rows * len(own), own.dtype)
        buffers = split_evenly(scratch, rows)
        arriving = [self.irecv(buffers[i], proxy, tag) for i, proxy in enumerate(self._proxies)]
        sends = []
        for start, partial in zip(batches, buffers[len(arriving) :], strict=True):
            owners = self._remote_ranks[start : start + local_size]
            padded = [parts[rank] for rank in owners + owners[:1] * (local_size - len(owners))]
            self._engine.reduce_scatter_parts(partial, padded, op)
            if self._engine.rank < len(owners):
                sends.append(self.isend(partial, owners[self._engine.rank], tag))
        self._engine.reduce_scatter_parts(own, [parts[rank] for rank in self._local_ranks], op)

        def finish() -> None:
            for handle, partial in zip(arriving, buffers, strict=False):
                handle.wait()
                COMBINE[op](own, partial, out=own)
            for send in sends:
                send.wait()

        return finish

    def _comm_for(self, peer: int) -> tuple[Comm, int]:
        """Returns the communicator that reaches `peer`, and the peer's rank in it."""
        local = self._local_ranks
        return (self._engine, local.index(peer)) if peer in local else (self._between, peer)

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        self._refuse_forked_child()
        comm, peer = self._comm_for(peer)
        return comm.isend(tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        self._refuse_forked_child()
        comm, peer = self._comm_for(peer)
        return comm.irecv(tensor, peer, tag)

    def pulls_from(self, peer: int) -> bool:
        comm, peer = self._comm_for(peer)
        return comm.pulls_from(peer)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        comm, peer = self._comm_for(peer)
        comm.add_from(pieces, peer, tag)

    def close(self) -> None:
        self._engine.close()
        self._between.close()
