"""Runs each collective on the engine if it can carry it, and otherwise on an inner Gloo group."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, get_args

import torch
import torch.distributed as dist

from gradwire.backend import messages
from gradwire.backend.dispatch import Call
from gradwire.backend.operands import tensors_in
from gradwire.backend.ordering import Ordering
from gradwire.backend.steps import EngineCall, engine_call
from gradwire.backend.work import GlooWork, PythonWork, Work
from gradwire.comm.backends.collective_checker import CollectiveChecker
from gradwire.comm.backends.engine import Engine
from gradwire.comm.backends.gloo import disconnect
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.base import Routed
from gradwire.comm.forking import forked_child_error
from gradwire.comm.group import Group
from gradwire.comm.tensors import copy_back
from gradwire.comm.timeouts import timed_out
from gradwire.errors import RankError, UsageError


def attach_gloo(group: dist.ProcessGroup, gloo: Any) -> None:
    """Makes `gloo` the backend that torch's own kernels find in `group`."""
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for device in dist.Backend.backend_capability["gradwire"]:
        group._register_backend(torch.device(device), kind, gloo)


class Router:
    """Sends each of a group's collectives to the engine or to Gloo, and keeps them in order."""

    def __init__(self, group: Group, comm: Engine | HierarchicalComm, gloo: Any) -> None:
        self.comm, self.ordering = comm, Ordering(comm)
        self.gloo = gloo
        self.gloo_group = dist.ProcessGroup(group.store, group.rank, group.size)
        attach_gloo(self.gloo_group, gloo)
        # On one host, the core checks the calls itself.
        self._checker = None if isinstance(comm, Engine) else CollectiveChecker(group, comm)
        # The error that was given to `fail`, if that was called.
        self.failure: RankError | None = None
        self.forked = False
        fail = weakref.WeakMethod(self.fail)  # a work that the user keeps must not keep the group
        self.messages = messages.Messages(comm, lambda error: (fail() or comm.abort)(error))

    def skips(self, operator: str, tensors: Any) -> bool:
        """Returns whether this is a send or a receive that has to go straight to Gloo."""
        return operator in messages.OPERATORS and not self.messages.can_carry(tensors)

    def require_usable(self) -> None:
        """Raises in a forked child, and once the group has been ended by `fail`."""
        if self.forked:
            raise forked_child_error()
        if self.failure:
            raise self.failure

    def fail(self, error: RankError) -> None:
        """Makes every collective raise `error`, even one that another thread is blocked in."""
        self.failure = self.failure or error
        self.comm.abort(error)
        disconnect(self.gloo)

    def run(self, call: Call) -> PythonWork | None:
        """Starts `call`. Only a monitored barrier has no work to return."""
        arguments = call.arguments
        if call.operator in messages.OPERATORS:
            return self.messages.start(call.operator, arguments)
        seconds = arguments.get("timeout", -1) / 1000  # negative unless the caller set one
        if call.operator == "monitored_barrier_":
            self.ordering.drain(self.comm.timeout if seconds < 0 else seconds)
            self._monitored_barrier(call)
            return None
        if translated := engine_call(call.operator, arguments, self.comm):
            return self.run_on_engine(translated, arguments["async_op"], seconds)
        return self._run_on_gloo(call, seconds)

    def _monitored_barrier(self, call: Call) -> None:
        try:
            call.run_on(self.gloo_group)
        except RuntimeError as error:
            raise self.failure or error from None

    def _run_on_gloo(self, call: Call, seconds: float) -> PythonWork:
        """Starts `call` on Gloo, behind the collectives that were called before it."""

        def start() -> GlooWork:
            deadline.cancel()
            work = call.run_on(self.gloo_group)
            assert work is not None
            return self.wrap_gloo_work(work)

        values = [*call.arguments.values()]
        on_cpu = all(tensor.is_cpu for tensor in tensors_in(values))
        deadline = _StartDeadline(call.operator.strip("_"), seconds, self.fail)
        return self.ordering.run_on_gloo(start, tensors_in(values[0]), on_cpu, deadline.arm)

    def wrap_gloo_work(self, work: dist.Work) -> GlooWork:
        """Wraps a work of Gloo's, so that it raises the error given to `fail`."""
        router = weakref.ref(self)  # a work that the user keeps must not keep the group open
        return GlooWork(work, lambda: getattr(router(), "failure", None))

    def run_on_engine(self, call: EngineCall, asynchronous: bool, seconds: float) -> Work:
        """Starts `call`, with a timeout of its own if `seconds` is positive."""
        comm = self.comm

        def job() -> None:
            deadline.cancel()
            group_timeout = comm.timeout
            if seconds > 0:
                comm.set_timeout(seconds)
            try:
                self._run_steps(call)
            finally:
                if seconds > 0:
                    with contextlib.suppress(UsageError):  # the group was closed meanwhile
                        comm.set_timeout(group_timeout)

        deadline = _StartDeadline(call.steps[0].name, seconds, self.fail)
        return self.ordering.run(job, call.outputs, asynchronous, deadline.arm)

    def _run_steps(self, call: EngineCall) -> None:
        """Runs the steps of `call`. Across hosts, it first checks that all ranks agree on each."""
        for tensor, copy in call.copies:
            copy.copy_(tensor.data)
        for step in call.steps:
            if self._checker is None:
                step.function(*step.arguments)
            else:
                assert isinstance(self.comm, HierarchicalComm)
                itself = step.name in get_args(Routed) or (
                    step.name == "all_reduce" and self.comm.checks_all_reduce(*step.arguments)
                )
                call_text = step.name if itself else step.describe()
                # Only inference mode may write to every kind of tensor that a caller can have.
                with self._checker.around(call_text, checks_itself=itself), torch.inference_mode():
                    step.function(*step.arguments)
        for tensor, copy in call.copies:
            copy_back(tensor, copy)


class _StartDeadline:
    """Applies a call's own timeout to the time that it spends queued behind earlier calls."""

    def __init__(self, name: str, seconds: float, fail: Callable[[RankError], None]) -> None:
        self._name, self._seconds, self._fail = name, seconds, fail
        self._timer: threading.Timer | None = None

    def arm(self) -> None:
        """Starts the timer that fails the group, if the call has a timeout of its own."""
        if self._seconds > 0:
            late = "a rank that has not joined an earlier collective"
            error = timed_out(self._name, self._seconds, late)
            self._timer = threading.Timer(self._seconds, self._fail, [error])
            self._timer.daemon = True
            self._timer.start()

    def cancel(self) -> None:
        """Stops the timer, because the call has left the queue."""
        if self._timer:
            self._timer.cancel()
