"""Implements the `gradwire` backend on several hosts: the engine inside each, and TCP between.

In every collective, a byte crosses to a host once, however many ranks are there.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import tree_broadcast, tree_reduce
from gradwire.comm.backends.agreement import (
    compare_calls,
    counts_checksum,
    counts_mismatch,
    dtype_name,
)
from gradwire.comm.backends.gloo import Gloo
from gradwire.comm.backends.library import LibraryComm, wide_type
from gradwire.comm.backends.messages import algorithm_for
from gradwire.comm.base import Comm, Finish, Handle, Op, Routed
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group, host_of
from gradwire.comm.run_steps import COMBINE, run_steps
from gradwire.comm.tensors import flat_view, split_evenly
from gradwire.comm.two_level import TwoLevelAllReduce
from gradwire.errors import RankError

if TYPE_CHECKING:  # the engine needs the C++ core, which may be missing
    from gradwire.comm.backends.engine import Engine
    from gradwire.comm.backends.tcp_mesh import TcpMesh

# This tag differs from those of users and of the algorithms.
_TAG = 16383
# Collectives that are finished later have their own tag, so that no other call takes their
# messages.
_STARTED_TAG = 16382
# A broadcast or a reduce moves in pieces, so that a host passes one on while the next arrives.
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
        self._mesh = None if isinstance(between, Gloo) else between
        self.uses_gloo = self._mesh is None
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
        owner = "Gloo's " * self.uses_gloo
        return (
            f"{self._engine.path(dtype)}; between hosts, {owner}{self._between.path(torch.uint8)}"
        )

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        return self._engine.allocate(count, dtype)

    def barrier(self) -> None:
        self.require_same_call("barrier")
        if self.uses_gloo:  # the other hosts' answers then come up to milliseconds apart
            self._engine.barrier()

    def require_same_call(self, call: str) -> None:
        """Raises MismatchError on all ranks, unless all describe their call by the same text."""
        self._refuse_forked_child()
        if not (self._mesh and self._mesh.agree(call)):
            compare_calls(self, call, self._name_of)

    def checks_all_reduce(self, tensor: Tensor, op: Op) -> bool:
        """Returns whether this all-reduce includes `require_same_call`, in its first message."""
        return self._mesh is not None and op != "avg" and self._mesh.can_reduce(tensor)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        # The engine waits longer than the network. A late rank of this host may only be waiting for
        # another host, and then its own timeout names the rank that is really late.
        self._engine.set_timeout(seconds + 1)
        self._between.set_timeout(seconds)

    def set_in_background(self, in_background: bool) -> None:
        self._engine.set_in_background(in_background)
        if self._mesh:
            self._mesh.set_in_background(in_background)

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
        if self._mesh and self._mesh.can_reduce(tensor):
            call = f"all_reduce({tensor.numel()} x {dtype_name(tensor)}, {op})"
            self._all_reduce_if_agreed(call, tensor, op)
        else:
            self._all_reduce_in_two_levels(flat_view(tensor), op, None)

    def _all_reduce_if_agreed(self, call: str, tensor: Tensor, op: Op) -> None:
        """Does `require_same_call` and an all-reduce, in the same messages if the mesh can."""
        if self._mesh is None:
            self.require_same_call(call)
            self._all_reduce_in_two_levels(tensor, op, None)
        elif not self._mesh.all_reduce_if_agreed(call, tensor, op):
            compare_calls(self, call, self._name_of)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        if wire is None:
            self._library_all_reduce(flat, op)
        else:
            self._all_reduce_in_two_levels(flat, op, wire)

    def _all_reduce_in_two_levels(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        between = algorithm_for(flat.nbytes)
        TwoLevelAllReduce(self, self._hosts, self._engine, between).all_reduce(flat, op, wire)

    def _leaders(self, root: int) -> tuple[list[int], int, int]:
        """Returns the rank that acts for each host, and the indices of this host and the root's."""
        leaders = [root if root in host else host[0] for host in self._hosts]
        return leaders, host_of(self._hosts, self.rank), host_of(self._hosts, root)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._refuse_forked_child()
        leaders, host_index, root_host = self._leaders(root)
        for piece in flat_view(tensor).split(_PIECE_BYTES // tensor.itemsize):
            if self.rank == leaders[host_index]:
                steps = tree_broadcast(host_index, len(leaders), len(piece), root_host)
                run_steps(self, leaders, steps, piece, "sum")
            self._engine.broadcast(piece, self._local_ranks.index(leaders[host_index]))

    def _library_reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        self._refuse_forked_child()
        leaders, host_index, root_host = self._leaders(root)
        leader = leaders[host_index]
        for piece in flat_view(tensor).split(_PIECE_BYTES // tensor.itemsize):
            steps, total = tree_reduce(host_index, len(leaders), len(piece), root_host), piece
            sums = len(self._local_ranks) > 1 or any(step.adds for step in steps)
            if self.rank == leader != root and sums:  # only the root's tensor may change
                total = self.scratch("reduce", len(piece), piece.dtype)
            if len(self._local_ranks) > 1 or total is not piece:
                self._engine.reduce_into(total, piece, self._local_ranks.index(leader), op)
            if self.rank == leader:
                run_steps(self, leaders, steps, total, op)

    def _all_to_all_parts(
        self, outputs: list[Tensor], inputs: list[Tensor], kind: Routed, root: int
    ) -> None:
        """Checks that the ranks agree on the call and on each count, and then moves the parts."""
        self._refuse_forked_child()
        direction = "to" if kind == "gather" else "from"
        rooted = f", {direction} rank {self._name_of(root)}" * (kind != "all_to_all")
        checksum = torch.tensor([counts_checksum(self.rank, outputs, inputs)], device="cpu")
        self._all_reduce_if_agreed(f"{kind}({dtype_name(inputs[0])}{rooted})", checksum, "sum")
        if checksum.item():
            raise counts_mismatch(self, kind, outputs, inputs, self._name_of)
        # Each rank begins with the next one, so that no rank is everyone's first.
        peers = sorted(self._remote_ranks, key=lambda peer: (peer - self.rank) % self.size)
        handles = self._start_parts(outputs, inputs, peers)
        local = self._local_ranks
        self._engine.all_to_all_parts([outputs[r] for r in local], [inputs[r] for r in local])
        for handle in handles:
            handle.wait()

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
        if wide_type(share.dtype) != share.dtype:  # the sum might not fit 16 bits
            divided = [part / self.size for part in parts]
            return self._start_scatter(share, divided, "sum", _STARTED_TAG, slot)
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
        batches = range(0, len(self._remote_ranks), local_size) if local_size > 1 else ()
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
        if local_size > 1:
            self._engine.reduce_scatter_parts(own, [parts[rank] for rank in self._local_ranks], op)
        else:  # a rank's own parts are then its host's sums, and need no copy
            sends = [self.isend(parts[rank], rank, tag) for rank in self._remote_ranks]

        def finish() -> None:
            total = own if local_size > 1 else flat_view(parts[self.rank])
            for handle, partial in zip(arriving, buffers, strict=False):
                handle.wait()
                total = COMBINE[op](total, partial, out=own)
            for send in sends:
                send.wait()

        return finish

    def comm_for(self, peer: int) -> tuple[Comm, int]:
        """Returns the communicator that reaches `peer`, and the peer's rank in it."""
        local = self._local_ranks
        return (self._engine, local.index(peer)) if peer in local else (self._between, peer)

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        self._refuse_forked_child()
        comm, peer = self.comm_for(peer)
        return comm.isend(tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        self._refuse_forked_child()
        comm, peer = self.comm_for(peer)
        return comm.irecv(tensor, peer, tag)

    def pulls_from(self, peer: int) -> bool:
        comm, peer = self.comm_for(peer)
        return comm.pulls_from(peer)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        comm, peer = self.comm_for(peer)
        comm.add_from(pieces, peer, tag)

    def close(self) -> None:
        self._engine.close()
        self._between.close()
