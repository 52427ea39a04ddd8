"""Implements the `gradwire` backend for the ranks of one host, on the shared-memory C++ core."""

import contextlib
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gradwire._core import COLLECTIVES, OPS
from gradwire._core import TYPES as TYPE_NAMES
from gradwire._core import Group as CoreGroup
from gradwire.comm.backends.core_messages import CoreMessages
from gradwire.comm.base import Comm, Handle, Op, Routed
from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import HostDiscovery
from gradwire.errors import RankError, UnavailableError, UsageError, WaitTimeoutError
from gradwire.system import linux
from gradwire.system.cgroup import free_memory

# The numbers by which the core knows each dtype and reduction.
TYPES = {getattr(torch, name): code for code, name in enumerate(TYPE_NAMES)}
OP_CODES = {name: code for code, name in enumerate(OPS)}
_SUM = OP_CODES["sum"]

# A chunk, its peer's chunk and the tensor's part of both have to fit in a core's own cache.
_CHUNK_BYTES = 128 * 1024

# The address of some elements, and their number.
_Span = tuple[int, int]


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


def _span(tensor: Tensor) -> _Span:
    return tensor.data_ptr(), tensor.numel()


class Engine(CoreMessages, Comm):
    """Communicates through shared memory. `join_host` makes one.

    Its ranks are numbered from 0 within the host.
    """

    core: CoreGroup

    def __init__(self, group: Group, core: CoreGroup, members: list[int]) -> None:
        super().__init__(group)
        self.rank, self.size = members.index(group.rank), len(members)
        self._adopt(core)

    def path(self, dtype: torch.dtype) -> str:
        return f"shared memory, {self.core.instructions}"

    def barrier(self) -> None:
        self.core.barrier()

    def wait_for_peers(self, timeout: float) -> bool:
        """Returns whether all ranks reach their next collective within `timeout` seconds."""
        return self.core.wait_for_peers(timeout)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self.core.set_timeout(seconds)

    def set_in_background(self, in_background: bool) -> None:
        """Tells the core whether calls come from a background thread while another computes."""
        self.core.set_in_background(in_background)

    def abort(self, error: RankError) -> None:
        """Ends the group and tells the other ranks why. Any thread may call it.

        A call that this rank is blocked in raises an error with the same text.
        """
        with contextlib.suppress(UsageError):  # a group that is closed has ended already
            self.core.abort(isinstance(error, WaitTimeoutError), str(error))

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        code = _dtype_code(torch.empty(0, dtype=dtype))
        if count < 0:
            raise UsageError(f"cannot allocate {count} elements; ask for 0 or more")
        nbytes = count * dtype.itemsize
        # A memfd has no size limit: asking for too much would wake the out-of-memory killer.
        pages = self.core.allocate(count, code, nbytes * self.size <= free_memory())
        return torch.from_numpy(pages).view(dtype)[:count]

    def _all_reduce(self, tensor: Tensor, op: Op) -> None:
        self.core.all_reduce(tensor.data_ptr(), tensor.numel(), _dtype_code(tensor), OP_CODES[op])

    def sum_unchecked(self, tensor: Tensor, code: int) -> None:
        """Sums a contiguous CPU tensor in place. `code` is its entry in `TYPES`."""
        self.core.all_reduce(tensor.data_ptr(), tensor.numel(), code, _SUM)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self.core.broadcast(tensor.data_ptr(), tensor.numel(), _dtype_code(tensor), root)

    def _reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        self.reduce_into(tensor, tensor, root, op)

    def reduce_into(self, total: Tensor, tensor: Tensor, root: int, op: Op) -> None:
        """Reduces a contiguous tensor into the root's `total`, which has its length and dtype."""
        addresses, code = (total.data_ptr(), tensor.data_ptr()), _dtype_code(tensor)
        self.core.reduce(*addresses, tensor.numel(), code, OP_CODES[op], root)

    def _all_to_all_parts(
        self, outputs: list[Tensor], inputs: list[Tensor], kind: Routed, root: int
    ) -> None:
        self._route(kind, root, [*map(_span, outputs)], [*map(_span, inputs)], inputs[0])

    # Cutting a short tensor into views would take several times as long as moving it.
    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        if (received.dtype, received.numel()) != (sent.dtype, sent.numel()):
            raise UsageError("the two tensors of an all-to-all must have one length and dtype")
        self._route("all_to_all", 0, self._even_spans(received), self._even_spans(sent), sent)

    def gather(self, whole: Tensor, share: Tensor, root: int) -> None:
        self._route("gather", root, *self._rooted_spans(whole, share, root), share)

    def scatter(self, share: Tensor, whole: Tensor, root: int) -> None:
        parts, own = self._rooted_spans(whole, share, root)
        self._route("scatter", root, own, parts, share)

    def _route(
        self, kind: Routed, root: int, outputs: list[_Span], inputs: list[_Span], like: Tensor
    ) -> None:
        self.core.all_to_all(outputs, inputs, _dtype_code(like), COLLECTIVES.index(kind), root)

    def _even_spans(self, whole: Tensor) -> list[_Span]:
        count = whole.numel() // self.size
        return [(address, count) for address in self._share_addresses(whole)]

    def _rooted_spans(
        self, whole: Tensor, share: Tensor, root: int
    ) -> tuple[list[_Span], list[_Span]]:
        """Returns, for each rank, its part of the root's `whole`, and what it has of `share`."""
        self._check_rank(root)
        self._check_share(share, whole)
        own = [_span(share) if rank == root else (0, 0) for rank in range(self.size)]
        return self._even_spans(whole) if self.rank == root else [(0, 0)] * self.size, own

    def _share_addresses(self, whole: Tensor) -> list[int]:
        """Returns the address of each rank's share of `whole`."""
        _dtype_code(whole)  # raises for a tensor that the core cannot address
        start, share_bytes = whole.data_ptr(), whole.nbytes // self.size
        return [start + rank * share_bytes for rank in range(self.size)]

    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        starts, code = self._share_addresses(whole), _dtype_code(share)
        self.core.reduce_scatter(share.data_ptr(), starts, share.numel(), code, OP_CODES[op])

    def _reduce_scatter_parts(self, share: Tensor, parts: list[Tensor], op: Op) -> None:
        starts, code = [part.data_ptr() for part in parts], _dtype_code(share)
        self.core.reduce_scatter(share.data_ptr(), starts, share.numel(), code, OP_CODES[op])

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        starts = self._share_addresses(whole)
        self.core.all_gather(starts, share.data_ptr(), share.numel(), _dtype_code(share))

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        starts = [part.data_ptr() for part in parts]
        self.core.all_gather(starts, share.data_ptr(), share.numel(), _dtype_code(share))

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("send", tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("receive", tensor, peer, tag)

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        for piece in pieces:
            self._post("add", piece, peer, tag).wait()

    def _post(self, kind: str, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self.post(kind, tensor, _dtype_code(tensor), peer, tag)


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
                fds.append(linux.create_memfd("gradwire"))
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
