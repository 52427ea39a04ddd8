"""Connects the ranks of one DistributedOptimizer, and runs their collectives in order."""

import contextlib
import dataclasses
import socket
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.collective_checker import CollectiveChecker
from gradwire.comm.backends.gloo import Gloo
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.backends.nccl import Nccl
from gradwire.comm.base import Comm, Finish
from gradwire.comm.connect import connect, join_engine
from gradwire.comm.from_torch import group_from_torch
from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import find_hosts
from gradwire.errors import GradwireError, RankError, UnavailableError, UsageError
from gradwire.system import network
from gradwire.tracing.recorder import StepRecorder
from gradwire.tracing.watched import watched_rank
from gradwire.training.checks.call_order import CallChecker, OutOfSyncError
from gradwire.training.tensors import broadcast_coalesced

T = TypeVar("T")

_BROADCAST_BYTES = 32 * 2**20
_CLOSE_WAIT_SECONDS = 60
# The operation and one rank's bytes, as `gradwire watch` lists a job's collective calls.
Traffic = tuple[str, int]
_CHECK = ("check", 0)


def timeout_of(group: dist.ProcessGroup | None) -> timedelta:
    """Returns the timeout of a torch process group, or of the default one."""
    group = group or dist.distributed_c10d._get_default_group()
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):  # a backend may lack it
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
        return timeout
    return dist.default_pg_timeout


def from_process_group(group: dist.ProcessGroup | None) -> Group:
    """Returns a `Group` with the ranks of a torch process group. All of them must call it."""
    if not dist.is_initialized():
        raise UsageError("there is no process group; call init_process_group() first")
    if dist.get_rank(group) < 0:
        raise UsageError("this rank is not in process_group; wrap the optimizer on its ranks only")
    group = group or dist.distributed_c10d._get_default_group()
    store = dist.PrefixStore("gradwire", dist.distributed_c10d._get_process_group_store(group))
    members = dist.get_process_group_ranks(group)
    return group_from_torch(store, group.rank(), group.size(), timeout_of(group), members)


def without_autograd(job: Callable[[], T]) -> T:
    """Runs `job` with autograd off.

    It enters `no_grad` only if needed. That costs a small model's step a percent, and autograd is
    usually off already during a backward pass.
    """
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

    Every series of collectives opens with `compare` or `start_compare`, and goes on with `run` or
    `start`.
    """

    def __init__(self, group: Group, backend: str, device: torch.device, workers: Workers) -> None:
        self.workers = workers
        self.recorder, self._name = StepRecorder(), ""
        self.hosts = find_hosts(group.with_prefix("hosts"))
        self.group = dataclasses.replace(group, device=device, address=self._address(group, device))
        self._backend = "nccl" if (backend, device.type) == ("auto", "cuda") else backend
        self.comm = self._connect()
        self._comms = [self.comm]
        self._checker = None
        if isinstance(self.comm, HierarchicalComm):
            self._checker = CollectiveChecker(self.group, self.comm)
            self.comm.set_in_background(True)
        # Overlap pays only while waiting for a network. MPI may not be called from a thread.
        self.overlaps = len(self.hosts) > 1 and not self.on_gpu and backend != "mpi"
        self._thread = ThreadPoolExecutor(1, "gradwire") if self.overlaps else None
        self._last_job: Future[None] | None = None
        # A GPU's collectives run on a stream of their own. Waiting for one holds up the compute,
        # so that is deferred until `finish`.
        self._deferred_waits: list[Finish] = []
        # Headers and flags stay on the CPU, since reading them from a GPU would stall the host.
        self.control = self.comm
        if self.on_gpu:
            on_cpu = dataclasses.replace(self.group, device=torch.device("cpu"))
            self._comms.append(Gloo(on_cpu.with_prefix("control")))
            self.control = self._comms[-1]
        self.calls = CallChecker(self.control, self.group.name_of)
        # For the deadlock watchdog: the thread of the user's loop, how many jobs it has started,
        # whether it is waiting for one, and the watchdog's verdict.
        self.training_thread, self.started, self.blocked = threading.get_ident(), 0, False
        self.deadlock: str | None = None

    @property
    def on_gpu(self) -> bool:
        return self.group.device.type != "cpu"

    @property
    def can_abort(self) -> bool:
        """Returns whether `abort` works with this backend and device."""
        return self.comm.device.type == "cpu" and self._backend in ("gradwire", "gloo")

    def abort(self) -> None:
        """Ends the communicators from another thread, so that a call that waits in one raises."""
        comm: Any
        for comm in self._comms:
            comm.abort(RankError(self.deadlock))

    def _address(self, group: Group, device: torch.device) -> str:
        """Returns the address at which the other ranks can reach this one."""
        if group.address or len(self.hosts) == 1:
            return group.address or network.LOOPBACK
        if group.interfaces:
            return network.address_of(group.interfaces[0])
        if device.type == "cuda" and (address := network.address_for_nccl()):
            return address
        return next(iter(network.resolve(socket.gethostname())), network.LOOPBACK)

    def _connect(self) -> Comm:
        """Connects the backend. "auto" tries the C++ engine, and falls back to Gloo."""
        if self._backend == "auto":
            try:
                self._backend = "gradwire"
                return join_engine(self.group.with_prefix("engine"))
            except UnavailableError as error:
                self._backend = "gloo"
                if self.group.rank == 0:
                    warnings.warn(f"gradwire falls back to Gloo: {error}", stacklevel=1)
        return connect(self._backend, self.group.with_prefix("all"))

    def subgroup(self, ranks: list[int]) -> Comm:
        """Returns a new communicator of the same backend for `ranks`, which include this one."""
        self._comms.append(connect(self._backend, self.group.with_prefix("part").subset(ranks)))
        return self._comms[-1]

    def subcontext(self, ranks: list[int]) -> "CommContext":
        """Returns a new context of the same backend for `ranks`, which include this one."""
        group = self.group.with_prefix("among").subset(ranks)
        context = CommContext(group, self._backend, self.group.device, Workers())
        context.recorder, context._name = self.recorder, f"from rank {ranks[0]}"
        return context

    @cached_property
    def host_comm(self) -> Comm:
        """Returns a communicator for the ranks of this host. The first use is a collective call."""
        return self.subgroup(self.hosts[host_of(self.hosts, self.group.rank)])

    def run(self, what: str, job: Callable[[], T], traffic: Traffic = _CHECK) -> T:
        """Runs `job`, which makes collective calls. A failure in it reaches all ranks."""
        self.started += 1
        try:
            self.blocked = True
            return self._execute(what, job, traffic)
        finally:
            self.blocked = False

    def _watched(self, op: str, nbytes: int | None) -> contextlib.AbstractContextManager[object]:
        """Returns a context that `gradwire watch` records as a collective, if it is running."""
        if (rank := watched_rank()) is None:
            return contextlib.nullcontext()
        members = [*map(self.group.name_of, range(self.group.size))]
        return rank.own_collective(op, members, nbytes)  # type: ignore[no-any-return]

    def _execute(self, what: str, job: Callable[[], T], traffic: Traffic = _CHECK) -> T:
        try:
            with self.recorder.collective(what, self._name), self._watched(*traffic):
                if self._checker is None:
                    return without_autograd(job)
                with self._checker.around(what, follows=True):
                    return without_autograd(job)
        except GradwireError:
            if self.deadlock:
                raise OutOfSyncError(self.deadlock) from None
            raise

    def compare(self, call: str, values: Sequence[int] = ()) -> list[list[int]] | None:
        """Raises unless all ranks are making this `call`, in the same step.

        Returns each rank's `values`, or None if all ranks have the same.
        """
        if self.comm.size == 1:
            return None
        exchange = partial(self.calls.exchange, call, self.calls.steps, values)
        return self.calls.values_in(self.run(call, exchange))

    def gather_json(self, value: object) -> list[Any]:
        """Returns every rank's `value`. It is slow, and is meant for building error messages."""
        return self.run("explain", partial(self.calls.gather_json, value))

    def raise_if_any(self, problem: str | None) -> None:
        """Raises a UsageError on every rank, with the first rank's `problem` that is not None."""
        problems = self.gather_json(problem) if self.comm.size > 1 else [problem]
        for rank, text in enumerate(problems):
            if text:
                where = "" if all(problems) else f"on rank {self.group.name_of(rank)}, "
                raise UsageError(where + text)

    def start_compare(self, call: str) -> None:
        """Runs `compare`, in the background if `overlaps` is set. It opens a series of `start`s."""
        if self._thread:
            exchange = partial(self.calls.exchange, call, self.calls.steps, ())
            self._submit(lambda: self.calls.values_in(self._execute(call, exchange)))
        else:
            self.compare(call)

    def start(self, what: str, job: Callable[[], Finish | None], traffic: Traffic = _CHECK) -> None:
        """Runs `job`, in the background if `overlaps` is set. Call `finish` before `run`.

        The job may leave its collectives under way, and return the function that completes them.
        """

        def whole_job() -> None:
            if finish := job():
                finish()

        if self._thread:
            self._submit(partial(self._execute, what, whole_job, traffic))
        elif not self.on_gpu:
            self.run(what, whole_job, traffic)
        elif finish := self.run(what, job, traffic):
            self._deferred_waits.append(finish)

    def _submit(self, job: Callable[[], object]) -> None:
        """Queues `job` on the background thread. It is skipped if an earlier job has failed."""
        assert self._thread is not None
        earlier = self._last_job

        def unless_earlier_failed() -> None:
            if earlier:
                earlier.result()
            job()

        self.started += 1
        self._last_job = self._thread.submit(unless_earlier_failed)

    def finish(self) -> None:
        """Waits for all background jobs, and raises the error of the first that failed."""
        waits, self._deferred_waits = self._deferred_waits, []
        if waits:
            self.run("the last buckets", lambda: [finish() for finish in waits], ("wait", 0))
        last_job, self._last_job = self._last_job, None
        if last_job:
            try:
                self.blocked = True
                recorded = self.recorder.collective("the last buckets", self._name)
                with recorded, self._watched("wait", None):
                    last_job.result()
            finally:
                self.blocked = False

    def wait_for_jobs(self) -> None:
        """Gives the background jobs some time to end, since other ranks may need their messages."""
        if self._last_job:
            wait([self._last_job], _CLOSE_WAIT_SECONDS)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Copies rank 0's `tensors` to every rank, in one call for each dtype and 32 MiB."""
        if not tensors or self.comm.size == 1:
            return
        job = partial(broadcast_coalesced, self.comm, tensors, 0, _BROADCAST_BYTES)
        nbytes = sum(each.nbytes for each in tensors)
        self.run(f"broadcast({nbytes} bytes)", job, ("broadcast", nbytes))

    def close(self, together: bool = True) -> None:
        """Closes the connections. Unless all ranks do so `together`, NCCL's stay open until exit.

        NCCL hangs if the ranks of a host do not all close it, and garbage collection has no order.
        """
        while self._comms:
            comm = self._comms.pop()
            if together or not isinstance(comm, Nccl):
                comm.close()
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
