"""The connections that a strategy works with."""

import contextlib
import dataclasses
import socket
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.collective_checker import CollectiveChecker
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.base import Comm
from gradwire.comm.connect import connect, join_engine
from gradwire.comm.from_torch import group_from_torch
from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import find_hosts
from gradwire.errors import GradwireError, RankError, UnavailableError, UsageError
from gradwire.system import network
from gradwire.tracing.recorder import StepRecorder
from gradwire.training.checks.call_order import CallChecker, OutOfSyncError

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
    return group_from_torch(store, theirs.rank(), theirs.size(), timeout, members)


def without_autograd(job: Callable[[], T]) -> T:
    """`no_grad` costs a small model's step a percent, and a backward pass seldom needs it."""
    if not torch.is_grad_enabled():
        return job()
    with torch.no_grad():
        return job()


class Workers(NamedTuple):
    """Groups the ranks into workers of `devices` ranks each, which sum with `algorithm`."""

    devices: int = 1
    algorithm: str = "simple"


class CommContext:
    """Holds a strategy's communicators. All ranks must create it together.

    Every series of collectives opens with `compare` or `announce`, and goes on with `run` or
    `start`.
    """

    def __init__(self, group: Group, backend: str, device: torch.device, workers: Workers) -> None:
        self.workers = workers
        self.recorder = StepRecorder()
        self.hosts = find_hosts(group.with_prefix("hosts"))
        self.group = dataclasses.replace(group, device=device, address=self._address(group))
        self._backend = "nccl" if (backend, device.type) == ("auto", "cuda") else backend
        self.comm = self._connect()
        self._open = [self.comm]
        self._guard = None
        if isinstance(self.comm, HierarchicalComm):
            self._guard = CollectiveChecker(self.group, self.comm)
            self.comm.set_beside_compute(True)
        # Overlap pays only while waiting for a network. MPI may not be called from a thread.
        self.overlaps = len(self.hosts) > 1 and device.type == "cpu" and backend != "mpi"
        self._thread = ThreadPoolExecutor(1, "gradwire") if self.overlaps else None
        self._latest: Future[None] | None = None
        self.calls = CallChecker(self.comm, self.group.name_of)
        # For the deadlock watchdog: the thread of the user's loop, how many jobs it has started,
        # whether it is waiting for one, and the watchdog's verdict.
        self.training_thread, self.started, self.blocked = threading.get_ident(), 0, False
        self.deadlock: str | None = None

    @property
    def can_interrupt(self) -> bool:
        return self.comm.device.type == "cpu" and self._backend in ("gradwire", "gloo")

    def interrupt(self) -> None:
        """Ends the communicators from another thread, so that a call that waits in one raises."""
        comm: Any
        for comm in self._open:
            comm.abort(RankError(self.deadlock))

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
                return join_engine(self.group.with_prefix("engine"))
            except UnavailableError as error:
                self._backend = "gloo"
                if self.group.rank == 0:
                    warnings.warn(f"gradwire falls back to Gloo: {error}", stacklevel=1)
        return connect(self._backend, self.group.with_prefix("all"))

    def among(self, ranks: list[int]) -> Comm:
        """The same backend over some ranks, this one among them."""
        self._open.append(connect(self._backend, self.group.with_prefix("part").subset(ranks)))
        return self._open[-1]

    @cached_property
    def inside_host(self) -> Comm:
        return self.among(self.hosts[host_of(self.hosts, self.group.rank)])

    def run(self, what: str, job: Callable[[], T]) -> T:
        """Runs `job`, which makes collective calls. A failure in it reaches all ranks."""
        self.started += 1
        try:
            self.blocked = True
            return self._execute(what, job)
        finally:
            self.blocked = False

    def _execute(self, what: str, job: Callable[[], T]) -> T:
        try:
            with self.recorder.collective(what):
                if self._guard is None:
                    return without_autograd(job)
                with self._guard.around(what, follows=True):
                    return without_autograd(job)
        except GradwireError:
            if self.deadlock:
                raise OutOfSyncError(self.deadlock) from None
            raise

    def compare(self, call: str, facts: Sequence[int] = ()) -> list[list[int]] | None:
        """Raises unless all ranks are making this `call`.

        Returns each rank's `facts`, or None if all have the same.
        """
        if self.comm.size == 1:
            return None
        return self.calls.facts_in(self.run(call, partial(self.calls.exchange, call, facts)))

    def gather_json(self, value: object) -> list[Any]:
        return self.run("explain", partial(self.calls.gather_json, value))

    def raise_first(self, refusal: str | None) -> None:
        """Raises, on every rank, the `refusal` of the first rank that has one."""
        refusals = self.gather_json(refusal) if self.comm.size > 1 else [refusal]
        for rank, text in enumerate(refusals):
            if text:
                where = "" if all(refusals) else f"on rank {self.group.name_of(rank)}, "
                raise UsageError(where + text)

    def announce(self, call: str) -> None:
        """As `compare`, but it may return early. It opens a series of `start`s."""
        if self._thread:
            exchange = partial(self.calls.exchange, call, ())
            self._submit(lambda: self.calls.facts_in(self._execute(call, exchange)))
        else:
            self.compare(call)

    def start(self, what: str, job: Callable[[], None]) -> None:
        """As `run`, but it may return early. Call `finish` before any other call."""
        if self._thread:
            self._submit(partial(self._execute, what, job))
        else:
            self.run(what, job)

    def _submit(self, job: Callable[[], object]) -> None:
        assert self._thread is not None
        earlier = self._latest

        def unless_earlier_failed() -> None:
            if earlier:
                earlier.result()
            job()

        self.started += 1
        self._latest = self._thread.submit(unless_earlier_failed)

    def finish(self) -> None:
        """Waits for all that was started. The last job fails if any before it did."""
        latest, self._latest = self._latest, None
        if latest:
            try:
                self.blocked = True
                with self.recorder.collective("the last buckets"):
                    latest.result()
            finally:
                self.blocked = False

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
