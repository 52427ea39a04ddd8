"""Defines the process group that `init_process_group("gradwire")` creates."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.backend import steps
from gradwire.backend.dispatch import Dispatching, all_reduce_is_observed, is_dispatching
from gradwire.backend.operands import is_plain_cpu_tensor, refuse_lazy_views, tensors_in
from gradwire.backend.router import Router, attach_gloo
from gradwire.backend.untraced import untraced
from gradwire.backend.work import Work
from gradwire.comm.backends.engine import Engine
from gradwire.comm.backends.gloo import disconnect
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.forking import protect_from_children
from gradwire.comm.group import Group
from gradwire.errors import RankError, UsageError

_Base: Any = dist.ProcessGroup
_AllreduceOptions = dist.AllreduceOptions
_SUM: Any = dist.ReduceOp.SUM
_NO_TIMEOUT = _AllreduceOptions().timeout
_TORCH_ALL_REDUCE = inspect.unwrap(dist.all_reduce).__code__
_registers_works = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input

_COLLECTIVES = (
    "allreduce_coalesced",
    "broadcast",
    "barrier",
    "monitored_barrier",
    "allgather",
    "allgather_coalesced",
    "reduce_scatter",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
)
# Each method's old name, and its name from torch 2.13 or 2.14 on.
_RENAMED_COLLECTIVES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
    "gather_into_tensor": "gather_single",
}
_P2P_METHODS = ("send", "recv", "recv_anysource")


class GradwireGroup(dist.ProcessGroup):
    """Passes each collective through PyTorch's dispatcher to a `Router`.

    It holds two Gloo groups. `routed` belongs to the router, which may start a call late to keep it
    in order with the engine's. `direct` takes what torch hands to a backend without passing our
    kernels: sparse tensors, operators that C++ calls by itself, and the sends and receives that the
    engine cannot carry. On a single Gloo group those could overtake a delayed call on some ranks.
    """

    def __init__(
        self, group: Group, comm: Engine | HierarchicalComm, routed: Any, direct: Any
    ) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        attach_gloo(self, direct)
        self._direct, self._router = direct, Router(group, comm, routed)
        self._ordering = self._router.ordering
        # Gloo's sequence number also counts sends and receives, although ranks make different
        # numbers of them. They are counted here so that they can be subtracted.
        self._p2p_calls, self._p2p_lock = 0, threading.RLock()
        # Why tensors that are not on the CPU are refused, if they are.
        self.cpu_only: str | None = None
        direct.owner = weakref.ref(self)
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self._router.forked = True

    @untraced
    def getBackendName(self) -> str:
        return "gradwire"

    def get_group_store(self) -> dist.Store:
        return self._router.gloo_group.get_group_store()

    def _get_sequence_number_for_group(self) -> int:
        """Returns how many collectives this rank has called, whether or not they have finished."""
        with self._p2p_lock:
            direct: int = self._direct._get_sequence_number_for_group() - self._p2p_calls
        return self._ordering.calls + direct

    def _fail(self, error: RankError) -> None:
        """Aborts the group from any thread.

        A collective that this rank waits for raises `error`.
        """
        if not self._router.forked:
            self._router.fail(error)
            disconnect(self._direct)

    @untraced
    def allreduce(self, tensors: Any = None, opts: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Starts an all-reduce. It skips the dispatcher if nothing there could see the call."""
        one_tensor = type(opts) is _AllreduceOptions and type(tensors) is list and len(tensors) == 1
        if one_tensor and is_plain_cpu_tensor(tensors[0]) and not all_reduce_is_observed():
            # A blocking sum is the commonest call, and for a short tensor Python takes nearly all
            # of its time, so it has a fast path.
            plain_sum = not opts.asyncOp and opts.reduceOp == _SUM and opts.timeout == _NO_TIMEOUT
            if plain_sum and self._ordering.try_fast_sum(tensors[0]):
                # dist.all_reduce needs no work, and making one would take as long as the sum.
                caller = sys._getframe().f_back
                return None if caller and caller.f_code is _TORCH_ALL_REDUCE else Work([*tensors])
            if work := self._all_reduce_on_engine(tensors[0], opts):
                return work
        given = [argument for argument in (tensors, opts) if argument is not None]
        self._check_call(tensors, tensors)
        if one_tensor and tensors[0].is_sparse and opts.reduceOp == _SUM:  # Gloo refuses others
            return self._all_reduce_sparse(tensors, opts)
        with Dispatching() as dispatching:
            return dispatching.python_work(_Base.allreduce(self, *given, *args, **kwargs))

    def _all_reduce_sparse(self, tensors: list[Tensor], opts: Any) -> Any:
        """Starts the sum of a sparse tensor, which torch's own kernel gives to Gloo.

        torch's method would hold the GIL while it waits for Gloo's queue. Gloo's thread holds that
        queue while it frees the previous call's tensors, which needs the GIL, so both could hang.
        Calling the operator releases the GIL.
        """
        boxed_sum = torch.classes.c10d.ReduceOp()
        milliseconds = opts.timeout // timedelta(milliseconds=1)
        with Dispatching() as dispatching:
            _, boxed = torch.ops.c10d.allreduce_.default(
                tensors, self.boxed(), boxed_sum, None, opts.asyncOp, milliseconds
            )
            work = dispatching.python_work(dist.Work.unbox(boxed))
        if type(work) is dist.Work:
            self._ordering.track_gloo_work(self._router.wrap_gloo_work(work))
        return work

    def _all_reduce_on_engine(self, tensor: Tensor, opts: Any) -> Work | None:
        """Starts an all-reduce without the dispatcher, or returns None if it must go through it."""
        self._router.require_usable()
        call = steps.all_reduce(self._router.comm, [tensor], int(opts.reduceOp.op))
        if call is None or _registers_works():
            return None
        return self._router.run_on_engine(call, opts.asyncOp, opts.timeout.total_seconds())

    def _check_call(self, outputs: object, everything: object) -> None:
        """Raises if the group cannot take these tensors, or cannot write a result to `outputs`."""
        self._router.require_usable()
        if self.cpu_only and not all(each.is_cpu for each in tensors_in(everything)):
            raise UsageError(self.cpu_only)
        refuse_lazy_views(outputs)

    def set_timeout(self, timeout: timedelta) -> None:
        self._router.comm.set_timeout(timeout.total_seconds())
        self._router.messages.timeout = timeout.total_seconds()
        self._router.gloo_group.set_timeout(timeout)
        self._direct.set_timeout(timeout)

    def shutdown(self) -> None:
        if not self._router.forked:
            self._ordering.close(self._router.comm.timeout)
            self._router.gloo_group.shutdown()
            self._direct.shutdown()

    def abort(self) -> None:
        if not self._router.forked:
            self._ordering.close(0)
            self._router.gloo_group.abort()
            self._direct.abort()


def _collective_override(name: str) -> Callable[..., Any]:
    """Returns an override that calls torch's method `name`, so that it ends in our kernel."""
    torch_method = getattr(_Base, name)

    def method(self: GradwireGroup, *args: Any, **kwargs: Any) -> Any:
        self._check_call(args[:1], args)
        with Dispatching() as dispatching:
            return dispatching.python_work(torch_method(self, *args, **kwargs))

    return method


def _p2p_override(name: str) -> Callable[..., Any]:
    """Returns a method that starts a send or a receive, and keeps it out of the sequence number."""
    torch_method = getattr(_Base, name)

    def method(self: GradwireGroup, *args: Any, **kwargs: Any) -> Any:
        self._check_call(args[:1] if name != "send" else (), args)
        with self._p2p_lock, Dispatching() as dispatching:
            before = self._direct._get_sequence_number_for_group() - self._p2p_calls
            try:
                return dispatching.python_work(torch_method(self, *args, **kwargs))
            finally:
                self._p2p_calls = self._direct._get_sequence_number_for_group() - before

    return method


def _override(name: str, method: Any) -> None:
    """Installs `method` on `GradwireGroup` as `name`, hidden from torch.compile."""
    # torch's method would call the override again, unless the calling frame has the same name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    setattr(GradwireGroup, name, untraced(method))


def _alias(old: str, new: str) -> None:
    """Makes a method's `old` name lead to the override of its `new` name."""

    def method(self: GradwireGroup) -> Any:
        # When the new name's override calls it, torch's method looks for one of the old name.
        return getattr(super(GradwireGroup, self), old) if is_dispatching() else getattr(self, new)

    setattr(GradwireGroup, old, property(untraced(method)))


def _add_methods() -> None:
    """Overrides the collectives, sends and receives that this version of torch has."""
    for name in _COLLECTIVES:
        _override(name, _collective_override(name))
    for old, new in _RENAMED_COLLECTIVES.items():
        if hasattr(_Base, new):
            _override(new, _collective_override(new))
            if hasattr(_Base, old):
                _alias(old, new)
        elif hasattr(_Base, old):
            _override(old, _collective_override(old))
    for name in _P2P_METHODS:
        _override(name, _p2p_override(name))


_add_methods()
