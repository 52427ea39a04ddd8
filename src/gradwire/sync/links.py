"""The connections that a strategy works with."""

import contextlib
import dataclasses
import socket
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends import connect, join_engine
from gradwire.comm.base import Comm
from gradwire.comm.group import Group, host_of
from gradwire.comm.guard import Guard
from gradwire.comm.joining import beside_torch
from gradwire.comm.meeting import find_hosts
from gradwire.comm.spanning import Spanning
from gradwire.errors import UnavailableError, UsageError
from gradwire.sync.timeline import Timeline
from gradwire.system import network

T = TypeVar("T")


def group_like(theirs: dist.ProcessGroup | None) -> Group:
    """A collective call, among the ranks of a torch group of any backend."""
    if not dist.is_initialized():
        raise UsageError("there is no process group; call init_process_group() first")
    if dist.get_rank(theirs) < 0:
        raise UsageError("this rank is not in process_group; wrap the optimizer on its ranks only")
    theirs = theirs or dist.distributed_c10d._get_default_group()
    timeout = dist.default_pg_timeout
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):  # not every backend says
        timeout = theirs._get_backend(theirs._device_types[0]).options._timeout
    store = dist.PrefixStore("gradwire", dist.distributed_c10d._get_process_group_store(theirs))
    members = dist.get_process_group_ranks(theirs)
    return beside_torch(store, theirs.rank(), theirs.size(), timeout, members)


def without_autograd(job: Callable[[], T]) -> T:
    """`no_grad` costs a small model's step a percent, and a backward pass seldom needs it."""
    if not torch.is_grad_enabled():
        return job()
    with torch.no_grad():
        return job()


class Links:
    """Making one is a collective call."""

    def __init__(self, group: Group, backend: str, device: torch.device) -> None:
        self.timeline = Timeline()
        self.hosts = find_hosts(group.within("hosts"))
        self.group = dataclasses.replace(group, device=device, address=self._address(group))
        self._backend = "nccl" if (backend, device.type) == ("auto", "cuda") else backend
        self.comm = self._connect()
        self._open = [self.comm]
        self._guard = None
        if isinstance(self.comm, Spanning):
            self._guard = Guard(self.group, self.comm)
            self.comm.set_beside_compute(True)
        # Overlap pays only while waiting for a network. MPI may not be called from a thread.
        self.overlaps = len(self.hosts) > 1 and device.type == "cpu" and backend != "mpi"
        self._thread = ThreadPoolExecutor(1, "gradwire") if self.overlaps else None
        self._started: list[Future[None]] = []

    def _address(self, group: Group) -> str:
        if group.address or len(self.hosts) == 1:
            return group.address or network.LOOPBACK
        if group.interfaces:
            return network.address_of(group.interfaces[0])
        return next(iter(network.resolve(socket.gethostname())), network.LOOPBACK)

    def _connect(self) -> Comm:
        if self._backend == "auto":
            try:
                self._backend = "gradwire"
                return join_engine(self.group.within("engine"))
            except UnavailableError as error:
                self._backend = "gloo"
                if self.group.rank == 0:
                    warnings.warn(f"gradwire falls back to Gloo: {error}", stacklevel=1)
        return connect(self._backend, self.group.within("all"))

    def among(self, ranks: list[int]) -> Comm:
        """The same backend over some ranks, this one among them."""
        self._open.append(connect(self._backend, self.group.within("part").subset(ranks)))
        return self._open[-1]

    @cached_property
    def inside_host(self) -> Comm:
        return self.among(self.hosts[host_of(self.hosts, self.group.rank)])

    def run(self, what: str, job: Callable[[], None], follows: bool = False) -> None:
        """`job` makes collective calls. All ranks must be doing the same `what`.

        That goes without saying for one that always `follows` the last.
        """
        with self.timeline.span("blocked", what):
            if self._guard is None:
                without_autograd(job)
                return
            with self._guard.around(what, follows):
                without_autograd(job)

    def announce(self, what: str) -> None:
        """Opens a series of `start`s. Hosts agree on it while its first bucket is still filling."""
        if self._guard and self._thread:
            self._started.append(self._thread.submit(self.run, what, lambda: None))

    def start(self, what: str, job: Callable[[], None]) -> None:
        """As `run`, but it may return early. Call `finish` before any other call."""
        if self._thread:
            self._started.append(self._thread.submit(self.run, what, job, follows=True))
        else:
            self.run(what, job)

    def finish(self) -> None:
        started, self._started = self._started, []
        if started:
            with self.timeline.span("blocked", "the last buckets"):
                for each in started:
                    each.result()

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        """Every rank's become rank 0's, in one call per type and 32 MiB."""
        if not tensors or self.comm.size == 1:
            return
        packs: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = {}
        passed = 0
        for tensor in tensors:
            passed += tensor.nbytes
            packs.setdefault((tensor.dtype, tensor.device, passed >> 25), []).append(tensor)

        def job() -> None:
            for pack in packs.values():
                flat = torch.cat([each.reshape(-1) for each in pack]).to(self.comm.device)
                self.comm.broadcast(flat.view(torch.uint8), 0)
                if self.comm.rank:
                    parts = zip(flat.split([each.numel() for each in pack]), pack, strict=True)
                    torch._foreach_copy_(pack, [part.view(each.shape) for part, each in parts])

        self.run(f"broadcast({passed} bytes)", job)

    def close(self) -> None:
        while self._open:
            self._open.pop().close()
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
