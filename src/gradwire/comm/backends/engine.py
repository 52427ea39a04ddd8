"""The shared-memory core, for the ranks of one host."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwire import _core
from gradwire.comm.base import Comm, Handle, Op
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import HostDiscovery
from gradwire.errors import RankError, UnavailableError, UsageError, WaitTimeoutError
from gradwire.system.cgroup import free_memory

TYPES = {getattr(torch, name): code for code, name in enumerate(_core.TYPES)}
_OPS = {name: code for code, name in enumerate(_core.OPS)}
_SUM = _OPS["sum"]
_MOTIONS = {name: code for code, name in enumerate(_core.MOTIONS)}

# A chunk, its peer's chunk and the tensor's part of both have to fit in a core's own cache.
_CHUNK_BYTES = 128 * 1024


def _code(tensor: Tensor) -> int:
    """The core trusts the addresses that it gets, so every tensor passes through here."""
    code = TYPES.get(tensor.dtype)
    if code is None or not tensor.is_cpu:
        raise UsageError(
            f"the gradwire engine cannot take {tensor.dtype} on {tensor.device}; "
            f"it takes CPU tensors of {', '.join(_core.TYPES)}"
        )
    return code


@dataclass(frozen=True)
class _Transfer:
    engine: "Engine"
    request: _core.Request

    def wait(self, timeout: float | None = None) -> None:
        self.engine._wait(self.request, timeout)


def _close(core: _core.Group, in_flight: dict[_core.Request, Tensor]) -> None:
    core.close()
    in_flight.clear()


class Engine(Comm):
    """Made by `join_host`. Its ranks are numbered from 0 within the host."""

    def __init__(self, group: Group, core: _core.Group, members: list[int]) -> None:
        super().__init__(group)
        self.rank, self.size = members.index(group.rank), len(members)
        self._open: _core.Group | _Closed | _Forked = core
        # The core's helper thread reads and writes these, even if their handles are dropped.
        self._in_flight: dict[_core.Request, Tensor] = {}
        self._finalizer = weakref.finalize(self, _close, core, self._in_flight)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self._open = _Forked()

    def path(self, dtype: torch.dtype) -> str:
        return f"shared memory, {self._open.instructions}"

    def barrier(self) -> None:
        self._open.barrier()

    def wait_for_peers(self, patience: float) -> bool:
        """Whether all ranks are at their next collective within `patience` seconds."""
        return self._open.wait_for_peers(patience)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self._open.set_timeout(seconds)

    def set_beside_compute(self, beside: bool) -> None:
        """Whether calls now come from a thread in the background of one that computes."""
        self._open.set_beside_compute(beside)

    def abort(self, error: RankError) -> None:
        """Ends the group and tells the other ranks why. Any thread may call it.

        A call that this rank is blocked in raises an error with the same text.
        """
        with contextlib.suppress(UsageError):  # a group that is closed has ended already
            self._open.abort(isinstance(error, WaitTimeoutError), str(error))

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        code = _code(torch.empty(0, dtype=dtype))
        if count < 0:
            raise UsageError(f"cannot allocate {count} elements; ask for 0 or more")
        nbytes = count * dtype.itemsize
        # A memfd has no size limit: asking for too much would wake the out-of-memory killer.
        pages = self._open.allocate(count, code, nbytes * self.size <= free_memory())
        return torch.from_numpy(pages).view(dtype)[:count]

    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        self._open.all_reduce(tensor.data_ptr(), tensor.numel(), _code(tensor), _OPS[op])

    def sum_unchecked(self, tensor: Tensor, code: int) -> None:
        """Sums a contiguous CPU tensor in place. `code` is its entry in `TYPES`."""
        self._open.all_reduce(tensor.data_ptr(), tensor.numel(), code, _SUM)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._open.broadcast(tensor.data_ptr(), tensor.numel(), _code(tensor), root)

    def _starts(self, whole: Tensor) -> list[int]:
        _code(whole)
        start, each = whole.data_ptr(), whole.nbytes // self.size
        return [start + rank * each for rank in range(self.size)]

    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        starts = self._starts(whole)
        self._open.reduce_scatter(share.data_ptr(), starts, share.numel(), _code(share), _OPS[op])

    def _reduce_scatter_parts(self, share: Tensor, parts: list[Tensor], op: Op) -> None:
        starts = [part.data_ptr() for part in parts]
        self._open.reduce_scatter(share.data_ptr(), starts, share.numel(), _code(share), _OPS[op])

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._open.all_gather(self._starts(whole), share.data_ptr(), share.numel(), _code(share))

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        starts = [part.data_ptr() for part in parts]
        self._open.all_gather(starts, share.data_ptr(), share.numel(), _code(share))

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("send", tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("receive", tensor, peer, tag)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        for piece in pieces:
            self._post("add", piece, peer, tag).wait()

    def _post(self, motion: str, tensor: Tensor, peer: int, tag: int) -> Handle:
        code = _code(tensor)
        request = self._open.post(
            _MOTIONS[motion], tensor.data_ptr(), tensor.numel(), code, peer, tag
        )
        if not request.done:
            self._in_flight[request] = tensor
        return _Transfer(self, request)

    def _wait(self, request: _core.Request, timeout: float | None) -> None:
        self._open.wait(request, self.timeout if timeout is None else timeout)
        self._in_flight.pop(request, None)

    def close(self) -> None:
        if isinstance(self._open, _Forked):
            return
        self._finalizer()
        # Dropping the core unmaps its memory, once any call on another thread has returned.
        self._open = _Closed()


class _Closed:
    def __getattr__(self, name: str) -> Any:
        raise UsageError("the group is closed")


class _Forked:
    def __getattr__(self, name: str) -> Any:
        raise forked_child_error()


def _together(meeting: HostDiscovery, step: Callable[[], None]) -> None:
    """Runs `step` on every rank. If it fails on one, it raises on all."""
    problem = ""
    try:
        step()
    except (OSError, UnavailableError) as error:
        problem = str(error)
    for rank, text in enumerate(meeting.exchange(problem, str)):
        if text:
            raise UnavailableError(f"rank {meeting.name_of(rank)} cannot share memory: {text}")


def join_host(
    group: Group, chunk_bytes: int = _CHUNK_BYTES, portable: bool = False
) -> tuple[Engine, list[list[int]]]:
    """The engine of this rank's host, and the ranks of every host. A collective call.

    Tests make chunks tiny, and ask for the `portable` kernels on processors that have better.
    """
    fds: list[int] = []
    cores: list[_core.Group] = []
    with HostDiscovery(group) as meeting:
        hosts = meeting.hosts()
        members = hosts[host_of(hosts, group.rank)]

        def offer() -> None:
            if group.rank == members[0]:
                fds.append(os.memfd_create("gradwire"))
                for rank in members[1:]:
                    meeting.give(fds[0], rank)

        def attach() -> None:
            fd, place = fds.pop() if fds else meeting.take(), members.index(group.rank)
            names = [*map(group.name_of, members)]
            cores.append(_core.Group(fd, place, names, group.timeout, chunk_bytes, portable))

        try:
            _together(meeting, offer)
            _together(meeting, attach)
            return Engine(group, cores[0], members), hosts
        finally:
            cores.clear()
            for fd in fds:
                os.close(fd)
