"""Holds what the `gloo` and `nccl` backends, which are torch.distributed's, have in common.

They are used directly, without `init_process_group`, so a process can hold many at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.library import LibraryComm, as_bytes
from gradwire.comm.base import Finish, Handle, Op
from gradwire.comm.forking import forked_child_error, protect_from_children
from gradwire.comm.group import Group
from gradwire.comm.tensors import flat_view, split_evenly
from gradwire.comm.timeouts import ADVICE
from gradwire.errors import GradwireError, RankError, UsageError, WaitTimeoutError

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "product": dist.ReduceOp.PRODUCT,
}


def _with_op(options: Any, op: str) -> Any:
    options.reduceOp = _OPS[op]
    return options


def _with_root(options: Any, root: int) -> Any:
    options.rootRank = root
    return options


def _translate_error(what: str, error: RuntimeError) -> GradwireError:
    """Returns torch's error in the call `what` as a WaitTimeoutError or a RankError."""
    if "timed out" in str(error).lower() or "timeout" in str(error).lower():
        return WaitTimeoutError(f"{what}: {error}; after this timeout, {ADVICE}")
    return RankError(f"{what}: {error}")


@dataclass
class Transfer:
    """Tracks a send or a receive through torch's `Work`."""

    comm: "TorchComm"
    work: dist.Work | None
    what: str

    def wait(self) -> None:
        # Gloo would take a second wait as one for another message.
        if self.work is None:
            return
        self.comm.require_usable()
        try:
            self.work.wait(self.comm.message_timeout())
        except RuntimeError as error:
            raise self.comm.failure or _translate_error(self.what, error) from None
        self.work = None


class TorchComm(LibraryComm):
    """Implements `Comm` on the torch.distributed backend that `connect` returns."""

    missing_types = frozenset({torch.int16})

    def __init__(self, group: Group, connect: Callable[[], Any]) -> None:
        super().__init__(group)
        try:
            self._torch_backend: Any = connect()
        except RuntimeError as error:
            raise _translate_error("connecting", error) from None
        self._global_rank = group.name_of
        self._options = {op: _with_op(dist.AllreduceOptions(), op) for op in _OPS}
        # Why this rank aborted, if it has. Calls raise this in place of the library's own errors.
        self.failure: RankError | None = None
        self._forked = False
        protect_from_children(self)

    def after_fork(self) -> None:
        """Makes a forked child's copy refuse every call."""
        self._forked = True

    def require_usable(self) -> None:
        """Raises in a forked child, and once this rank has aborted."""
        if self._forked:
            raise forked_child_error()
        if self.failure:
            raise self.failure

    def set_timeout(self, seconds: float) -> None:
        """Sets the timeout of sends and receives. Collectives keep the backend's initial one."""
        self.timeout = seconds

    def message_timeout(self) -> timedelta:
        """Returns the timeout for a message's `Work.wait`, where 0 ms means the backend's own."""
        return timedelta(seconds=max(self.timeout, 1e-3))

    @property
    def _backend(self) -> Any:
        """Returns torch's backend, or raises if it can no longer be used."""
        backend = self._torch_backend  # read once, since another thread may close the group
        self.require_usable()
        if backend is None:
            raise UsageError("the group is closed")
        return backend

    def _start(self, method: str, *args: object) -> Finish:
        """Starts the collective `method`, under the backend's initial timeout."""

        def translating(call: Callable[..., Any], *args: object) -> Any:
            try:
                return call(*args)
            except RuntimeError as error:
                raise self.failure or _translate_error(method.strip("_"), error) from None

        work = translating(getattr(self._backend, method), *args)
        return partial(translating, work.wait)

    def _run(self, method: str, *args: object) -> None:
        self._start(method, *args)()

    def start_sum(self, flat: Tensor) -> Finish:
        return self._start("allreduce", [flat], self._options["sum"])

    def start_averaging(self, share: Tensor, parts: list[Tensor], slot: int) -> Finish:
        whole = torch.cat([*map(flat_view, parts)])
        return self._start_mean(partial(self._start_scatter, share, whole), whole, share)

    def start_reduce_scatter(self, share: Tensor, parts: list[Tensor]) -> Finish:
        return self._start_scatter(share, torch.cat([*map(flat_view, parts)]))

    def _start_scatter(self, share: Tensor, whole: Tensor) -> Finish:
        options = _with_op(dist.ReduceScatterOptions(), "sum")
        return self._start("_reduce_scatter_base", flat_view(share), whole, options)

    def _post(self, method: str, tensor: Tensor, peer: int, tag: int) -> Handle:
        """Starts a send or a receive of the tensor's bytes."""
        what = f"{method} with rank {self._global_rank(peer)}"
        try:
            work = getattr(self._backend, method)([as_bytes(tensor)], peer, tag)
        except RuntimeError as error:
            raise self.failure or _translate_error(what, error) from None
        return Transfer(self, work, what)

    def _library_all_reduce(self, tensor: Tensor, op: Op) -> None:
        self._run("allreduce", [tensor], self._options[op])

    def _library_reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None:
        options = _with_op(dist.ReduceScatterOptions(), op)
        self._run("_reduce_scatter_base", share.detach().view(-1), whole.detach().view(-1), options)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        self._run("broadcast", [as_bytes(tensor)], _with_root(dist.BroadcastOptions(), root))

    def _library_reduce(self, tensor: Tensor, root: int, op: Op) -> None:
        self._run("reduce", [tensor], _with_root(_with_op(dist.ReduceOptions(), op), root))

    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self._run(
            "alltoall_base", as_bytes(received), as_bytes(sent), [], [], dist.AllToAllOptions()
        )

    def _parts_of_root(self, whole: Tensor, root: int) -> list[list[Tensor]]:
        return [split_evenly(as_bytes(whole), self.size)] if self.rank == root else []

    def gather(self, whole: Tensor, share: Tensor, root: int) -> None:
        options = _with_root(dist.GatherOptions(), root)
        self._run("gather", self._parts_of_root(whole, root), [as_bytes(share)], options)

    def scatter(self, share: Tensor, whole: Tensor, root: int) -> None:
        options = _with_root(dist.ScatterOptions(), root)
        self._run("scatter", [as_bytes(share)], self._parts_of_root(whole, root), options)

    def _all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._run("_allgather_base", as_bytes(whole), as_bytes(share))

    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("send", tensor, peer, tag)

    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle:
        return self._post("recv", tensor, peer, tag)

    def close(self) -> None:
        if self._forked:
            return
        backend, self._torch_backend = self._torch_backend, None
        if backend is not None:
            backend.shutdown()
