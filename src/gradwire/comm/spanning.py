"""The `gradwire` backend on several hosts: the engine inside each, and Gloo between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Group, Handle, Op, flat_view, host_of
from gradwire.comm.gloo import Gloo
from gradwire.comm.library import LibraryComm
from gradwire.comm.messages import algorithm_for
from gradwire.comm.twolevel import TwoLevel


class Spanning(LibraryComm):
    def __init__(self, group: Group, engine: Comm, hosts: list[list[int]]) -> None:
        super().__init__(group)
        self._engine, self._hosts = engine, hosts
        self._host = hosts[host_of(hosts, self.rank)]
        self._gloo = Gloo(group.within("gloo"))

    def path(self, dtype: torch.dtype) -> str:
        return f"{self._engine.path(dtype)}; between hosts, Gloo's {self._gloo.path(torch.uint8)}"

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        return self._engine.allocate(count, dtype)

    def barrier(self) -> None:
        self._gloo.barrier()
        self._engine.barrier()  # Gloo lets ranks go up to milliseconds apart

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        self.all_reduce_as(flat_view(tensor), op, None)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        between = algorithm_for(flat.nbytes)
        TwoLevel(self, self._hosts, self._engine, between).all_reduce(flat, op, wire)

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        self._gloo.reduce_scatter(share, whole, op)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._gloo.broadcast(tensor, root)

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._gloo.all_gather(whole, share)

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
