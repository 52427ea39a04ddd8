"""Implements the `gradwire` backend for the ranks of one host, on the shared-memory C++ core."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire._core import OPS, REQUEST_KINDS, Request
from gradwire._core import TYPES as TYPE_NAMES
from gradwire._core import Group as CoreGroup
from gradwire.comm.base import Comm, Handle, Op
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import HostDiscovery
from gradwire.errors import RankError, UnavailableError, UsageError, WaitTimeoutError
from gradwire.system.cgroup import free_memory

# The numbers by which the core knows each dtype, reduction and kind of transfer.
TYPES = {getattr(torch, name): code for code, name in enumerate(TYPE_NAMES)}
OP_CODES = {name: code for code, name in enumerate(OPS)}
_SUM = OP_CODES["sum"]
REQUEST_CODES = {name: code for code, name in enumerate(REQUEST_KINDS)}

# A chunk, its peer's chunk and the tensor's part of both have to fit in a core's own cache.
_CHUNK_BYTES = 128 * 1024


def _dtype_code(tensor: Tensor) -> int:
    """Returns the core's number for the tensor's dtype, or raises if the core cannot take it.

    The core trusts the addresses that it gets, so every tensor passes through here.
    """
    code = TYPES.get(tensor.dtype)
    if code is None or not tensor.is_cpu:
        raise UsageError(
            f"the gradwire engine cannot take {tensor.dtype} on {tensor.device}; "
            f"it takes CPU tensors of {', '.join(TYPE_NAMES)}"
        )
    return code


@dataclass(frozen=True)
class _Transfer:
    """Tracks a send or a receive that the core is carrying out."""

    engine: "Engine"
    request: Request

    def wait(self) -> None:
        engine = self.engine
        engine._core.wait(self.request, engine.timeout)
        engine._in_flight.pop(self.request, None)


def _close(core: CoreGroup, in_flight: dict[Request, Tensor]) -> None:
    core.close()
    in_flight.clear()


class Engine(Comm):
    """Communicates through shared memory. `join_host` makes one.

    Its ranks are numbered from 0 within the host.
    """

    def __init__(self, group: Group, core: CoreGroup, members: list[int]) -> None:
        super().__init__(group)
        self.rank, self.size = members.index(group.rank), len(members)
        # Swapping in an object that raises saves every call a check of the group's state.
        self._core: CoreGroup | Unusable = core
        # The core's helper thread reads and writes these, even if their handles are dropped.
        self._in_flight: dict[Request, Tensor] = {}
        self._finalizer = weakref.finalize(self, _close, core, self._in_flight)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self._core = Unusable(forked=True)

    def path(self, dtype: torch.dtype) -> str:
        return f"shared memory, {self._core.instructions}"

    def barrier(self) -> None:
        self._core.barrier()

    def wait_for_peers(self, timeout: float) -> bool:
        """Returns whether all ranks reach their next collective within `timeout` seconds."""
        return self._core.wait_for_peers(timeout)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._core.set_timeout(seconds)

    def set_in_background(self, beside: bool) -> None:
        """Tells the core whether calls come from a background thread while another computes."""
        self._core.set_in_background(beside)

    def abort(self, error: RankError) -> None:
        """Ends the group and tells the other ranks why. Any thread may call it.

        A call that this rank is blocked in raises an error with the same text.
        """
        with contextlib.suppress(UsageError):  # a group that is closed has ended already
            self._core.abort(isinstance(error, WaitTimeoutError), str(error))

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        code = _dtype_code(torch.empty(0, dtype=dtype))
        if count < 0:
            raise UsageError(f"cannot allocate {count} elements; ask for 0 or more")
        nbytes = count * dtype.itemsize
        # A memfd has no size limit: asking for too much would wake the out-of-memory killer.
        pages = self._core.allocate(count, code, nbytes * self.size <= free_memory())
        return torch.from_numpy(pages).view(dtype)[:count]

    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        self._core.all_reduce(tensor.data_ptr(), tensor.numel(), _dtype_code(tensor), OP_CODES[op])

    def sum_unchecked(self, tensor: Tensor, code: int) -> None:
        """Sums a contiguous CPU tensor in place. `code` is its entry in `TYPES`."""
        self._core.all_reduce(tensor.data_ptr(), tensor.numel(), code, _SUM)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._core.broadcast(tensor.data_ptr(), tensor.numel(), _dtype_code(tensor), root)

    def _share_addresses(self, whole: Tensor) -> list[int]:
        """Returns the address of each rank's share of `whole`."""
        _dtype_code(whole)  # raises for a tensor that the core cannot address
        start, share_bytes = whole.data_ptr(), whole.nbytes // self.size
        return [start + rank * share_bytes for rank in range(self.size)]

    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        starts, code = self._share_addresses(whole), _dtype_code(share)
        self._core.reduce_scatter(share.data_ptr(), starts, share.numel(), code, OP_CODES[op])

    def _reduce_scatter_parts(self, share: Tensor, parts: list[Tensor], op: Op) -> None:
        starts, code = [part.data_ptr() for part in parts], _dtype_code(share)
        self._core.reduce_scatter(share.data_ptr(), starts, share.numel(), code, OP_CODES[op])

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        starts = self._share_addresses(whole)
        self._core.all_gather(starts, share.data_ptr(), share.numel(), _dtype_code(share))

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        starts = [part.data_ptr() for part in parts]
        self._core.all_gather(starts, share.data_ptr(), share.numel(), _dtype_code(share))

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("send", tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("receive", tensor, peer, tag)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        for piece in pieces:
            self._post("add", piece, peer, tag).wait()

    def _post(self, kind: str, tensor: Tensor, peer: int, tag: int) -> Handle:
        """Starts a transfer, and keeps its tensor alive until it has been waited for."""
        code, count = _dtype_code(tensor), tensor.numel()
        request = self._core.post(REQUEST_CODES[kind], tensor.data_ptr(), count, code, peer, tag)
        if not request.done:
            self._in_flight[request] = tensor
        return _Transfer(self, request)

    def close(self) -> None:
        if isinstance(self._core, Unusable):
            return
        self._finalizer()
        # Dropping the core unmaps its memory, once any call on another thread has returned.
        self._core = Unusable(forked=False)


@dataclass(frozen=True)
class Unusable:
    """Stands in for the core after `close` or in a forked child, and raises on any use."""

    forked: bool

    def __getattr__(self, name: str) -> Any:
        raise forked_child_error() if self.forked else UsageError("the group is closed")


def _run_on_all_ranks(discovery: HostDiscovery, step: Callable[[], None]) -> None:
    """Runs `step` on every rank. If it fails on one, it raises on all."""
    problem = ""
    try:
        step()
    except (OSError, UnavailableError) as error:
        problem = str(error)
    for rank, text in enumerate(discovery.exchange(problem, str)):
        if text:
            raise UnavailableError(f"rank {discovery.name_of(rank)} cannot share memory: {text}")


def join_host(
    group: Group, chunk_bytes: int = _CHUNK_BYTES, portable: bool = False
) -> tuple[Engine, list[list[int]]]:
    """Returns the engine of this rank's host, and the ranks of every host. All ranks must call it.

    Tests make chunks tiny, and ask for the `portable` kernels on processors that have better.
    """
    fds: list[int] = []
    cores: list[CoreGroup] = []
    with HostDiscovery(group) as discovery:
        hosts = discovery.hosts()
        members = hosts[host_of(hosts, group.rank)]

        def share_memfd() -> None:
            if group.rank == members[0]:
                fds.append(os.memfd_create("gradwire"))
                for rank in members[1:]:
                    discovery.send_fd(fds[0], rank)

        def attach() -> None:
            fd, local_rank = fds.pop() if fds else discovery.receive_fd(), members.index(group.rank)
            names = [*map(group.name_of, members)]
            cores.append(CoreGroup(fd, local_rank, names, group.timeout, chunk_bytes, portable))

        try:
            _run_on_all_ranks(discovery, share_memfd)
            _run_on_all_ranks(discovery, attach)
            return Engine(group, cores[0], members), hosts
        finally:
            cores.clear()
            for fd in fds:
                os.close(fd)
