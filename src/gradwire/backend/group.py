"""The process group that `init_process_group("gradwire")` makes."""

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
from gradwire.backend.operands import is_ordinary, refuse_lazy_views
from gradwire.backend.router import Router, attach_gloo
from gradwire.backend.untraced import untraced
from gradwire.backend.work import Work
from gradwire.comm.backends.engine import Engine
from gradwire.comm.backends.gloo import disconnect
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.forking import protect_from_children
from gradwire.comm.group import Group
from gradwire.errors import RankError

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
_MESSAGES = ("send", "recv", "recv_anysource")


class GradwireGroup(dist.ProcessGroup):
    """A process group whose collectives pass through the dispatcher to a `Router`.

    It holds two Gloo groups. The router's may start a call late, to keep it in order with the
    engine's. `direct` takes what torch hands to a backend without passing our kernels: sends,
    receives, sparse tensors and operators that C++ calls by itself. On a single Gloo group those
    could overtake a delayed call on some ranks only.
    """

    def __init__(
        self, group: Group, comm: Engine | HierarchicalComm, routed: Any, direct: Any
    ) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        attach_gloo(self, direct)
        self._direct, self._router = direct, Router(group, comm, routed)
        self._ordering = self._router.ordering
        # Gloo numbers sends and receives too, though ranks make different numbers of them.
        self._messages, self._counting = 0, threading.RLock()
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
        with self._counting:
            direct: int = self._direct._get_sequence_number_for_group() - self._messages
        return self._ordering.calls + direct

    def _fail(self, error: RankError) -> None:
        """Ends the group from any thread. A collective that this rank waits for raises `error`."""
        if not self._router.forked:
            self._router.fail(error)
            disconnect(self._direct)

    @untraced
    def allreduce(self, tensors: Any = None, opts: Any = None, *more: Any, **named: Any) -> Any:
        """Starts an all-reduce. It skips the dispatcher if nothing there could see the call."""
        usual = type(opts) is _AllreduceOptions and type(tensors) is list and len(tensors) == 1
        if usual and is_ordinary(tensors[0]) and not all_reduce_is_observed():
            # A blocking sum is the commonest call, and on a short tensor its time is all Python's.
            plain = not opts.asyncOp and opts.reduceOp == _SUM and opts.timeout == _NO_TIMEOUT
            if plain and self._ordering.sum_at_once(tensors[0]):
                # dist.all_reduce needs no work, and making one would take as long as the sum.
                caller = sys._getframe().f_back
                return None if caller and caller.f_code is _TORCH_ALL_REDUCE else Work([*tensors])
            if work := self._all_reduce_on_engine(tensors[0], opts):
                return work
        given = [each for each in (tensors, opts) if each is not None]
        self._check(tensors)
        with Dispatching() as dispatching:
            work = dispatching.python_work(_Base.allreduce(self, *given, *more, **named))
        if usual and tensors[0].is_sparse and type(work) is dist.Work:
            self._ordering.follow(self._router.gloo_work(work))
        return work

    def _all_reduce_on_engine(self, tensor: Tensor, opts: Any) -> Work | None:
        self._router.require_usable()
        call = steps.all_reduce(self._router.comm, [tensor], int(opts.reduceOp.op))
        if call is None or _registers_works():
            return None
        return self._router.run_on_engine(call, opts.asyncOp, opts.timeout.total_seconds())

    def _check(self, outputs: object) -> None:
        self._router.require_usable()
        refuse_lazy_views(outputs)

    def set_timeout(self, timeout: timedelta) -> None:
        self._router.comm.set_timeout(timeout.total_seconds())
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


def _collective(name: str) -> Callable[..., Any]:
    """Returns a method that has torch's own call the operator, which then ends in our kernel."""
    stock = getattr(_Base, name)

    def method(self: GradwireGroup, *args: Any, **kwargs: Any) -> Any:
        self._check(args[:1])
        with Dispatching() as dispatching:
            return dispatching.python_work(stock(self, *args, **kwargs))

    return method


def _message(name: str) -> Callable[..., Any]:
    """Returns a method that starts a send or a receive, and keeps it out of the sequence number."""
    stock = getattr(_Base, name)

    def method(self: GradwireGroup, *args: Any, **kwargs: Any) -> Any:
        self._router.require_usable()
        with self._counting:
            before = self._direct._get_sequence_number_for_group() - self._messages
            try:
                return stock(self, *args, **kwargs)
            finally:
                self._messages = self._direct._get_sequence_number_for_group() - before

    return method


def _override(name: str, method: Any) -> None:
    # torch's method would call the override again, unless the calling frame has the same name.
    method.__code__ = method.__code__.replace(co_name=name)
    method.__name__ = name
    setattr(GradwireGroup, name, untraced(method))


def _alias(old: str, new: str) -> None:
    def method(self: GradwireGroup) -> Any:
        # When the new name's override calls it, torch's method looks for one of the old name.
        return getattr(super(GradwireGroup, self), old) if is_dispatching() else getattr(self, new)

    setattr(GradwireGroup, old, property(untraced(method)))


def _add_methods() -> None:
    """Overrides the collectives, sends and receives that this version of torch has."""
    for name in _COLLECTIVES:
        _override(name, _collective(name))
    for old, new in _RENAMED_COLLECTIVES.items():
        if hasattr(_Base, new):
            _override(new, _collective(new))
            if hasattr(_Base, old):
                _alias(old, new)
        elif hasattr(_Base, old):
            _override(old, _collective(old))
    for name in _MESSAGES:
        _override(name, _message(name))


_add_methods()
