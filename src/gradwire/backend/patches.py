"""Wraps the few parts of torch that assume a backend written in C++."""

import functools
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.profiler import ExecutionTraceObserver

from gradwire.backend.untraced import untraced
from gradwire.backend.work import PythonWork

# The execution trace observers that have been started and still exist.
execution_traces: set[weakref.ref[ExecutionTraceObserver]] = set()


def _allow_monitored_barrier(backend: str) -> None:
    """Lets `monitored_barrier` run on `backend`. Before 2.14, torch wants the name "gloo"."""
    original = distributed_c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != backend:
            original(group, timeout, wait_all_ranks)
            return
        if timeout is None:
            timeout = dist.default_pg_timeout
        wait = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        group = group or dist.group.WORLD
        group.monitored_barrier(wait, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def _keep_join_work_alive() -> None:
    """Hands DDP's reducer a native work, since under `join` it keeps one that Python drops."""
    reducer: Any = dist.Reducer
    original = reducer._set_forward_pass_work_handle

    def set_forward_pass_work_handle(self: Any, work: Any, use_static_world_size: bool) -> None:
        original(
            self, work.native() if isinstance(work, PythonWork) else work, use_static_world_size
        )

    reducer._set_forward_pass_work_handle = untraced(set_forward_pass_work_handle)


def _track_execution_traces() -> None:
    """Records started observers in `execution_traces`, since torch cannot be asked for them."""
    observer: Any = ExecutionTraceObserver
    original = observer.start

    @functools.wraps(original)
    def start(self: ExecutionTraceObserver) -> None:
        execution_traces.add(weakref.ref(self, execution_traces.discard))
        original(self)

    observer.start = start


def apply(backend: str) -> None:
    """Installs the wrappers. They change nothing for other backends."""
    _keep_join_work_alive()
    _track_execution_traces()
    if torch.__version__ < "2.14":
        _allow_monitored_barrier(backend)
