"""Implements the `gloo` backend, which is torch.distributed's own over TCP."""

import contextlib
import itertools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.c10d import TorchComm
from gradwire.comm.base import ChainedHandle, Handle
from gradwire.comm.forking import sockets_closed_in_children
from gradwire.comm.group import Group
from gradwire.errors import RankError
from gradwire.system.network import addresses

_UNUSED_TAG = 2**31 - 1
_SHORTEST_WAIT = timedelta(milliseconds=1)


def disconnect(gloo: Any) -> None:
    """Closes a ProcessGroupGloo's sockets, so that every call waiting on them fails.

    Gloo has no call for this, but does it whenever a receive times out. Each of its interfaces has
    sockets of its own, and the tag chooses among them.
    """
    peers = set(range(gloo.size())) - {gloo.rank()}
    for interface, peer in itertools.product(range(len(gloo.options._devices)), peers):
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.zeros(1)], peer, _UNUSED_TAG - interface).wait(_SHORTEST_WAIT)


class Gloo(TorchComm):
    """Communicates through a ProcessGroupGloo.

    `connections` is how many times each interface is repeated, as in GLOO_SOCKET_IFNAME.
    """

    def __init__(self, group: Group, connections: int = 1) -> None:
        gloo: Any = dist.ProcessGroupGloo
        named = [{"interface": interface} for interface in group.interfaces]
        places = (named or [{"hostname": group.address}]) * connections

        def connect() -> Any:
            options = gloo._Options()
            options._devices = [
                gloo.create_device(**place) if any(place.values()) else gloo.create_default_device()
                for place in places
            ]
            options._threads = 2 * len(places)  # as torch sets it
            options._timeout = timedelta(seconds=group.timeout)
            backend = gloo(group.store, group.rank, group.size, options)
            # A rank that closed its sockets soon would fail those that are still connecting.
            backend.barrier().wait()
            return backend

        with sockets_closed_in_children():
            super().__init__(group, connect)
        interfaces = ",".join(group.interfaces) or addresses().get(group.address, group.address)
        self._path = f"TCP on {interfaces}, {len(places)} per pair"

    def path(self, dtype: torch.dtype) -> str:
        return self._path + self._widening_note(dtype)

    def barrier(self) -> None:
        self._run("barrier")

    def pulls_from(self, peer: int) -> bool:
        return self.device.type == "cpu"  # a GPU's tensor is staged as soon as it is posted

    def abort(self, error: RankError) -> None:
        """Makes every call raise `error`, even one that another thread is blocked in."""
        self.failure = self.failure or error
        if (backend := self._torch_backend) is not None and not self._forked:
            disconnect(backend)

    # Gloo's collectives stage CUDA tensors through the host, but its messages do not.
    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return super()._isend(tensor.cpu(), peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        if tensor.is_cpu:
            return super()._irecv(tensor, peer, tag)
        staged = torch.empty_like(tensor, device="cpu")
        handle = super()._irecv(staged, peer, tag)
        return ChainedHandle(handle, lambda: tensor.detach().copy_(staged))


def with_two_connections(group: Group) -> Gloo:
    return Gloo(group, 2)
