"""The process group: five collectives go through the engine, and all else to an inner Gloo."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from gradwire.backend.operands import alike, moving, reducing
from gradwire.backend.ordering import Ordering
from gradwire.backend.work import Work
from gradwire.comm.engine import Engine
from gradwire.comm.group import Group
from gradwire.comm.guard import Guard
from gradwire.comm.spanning import Spanning
from gradwire.comm.tensors import overlap, unpack
from gradwire.errors import UsageError

Tensors = list[Tensor]
Pairs = Sequence[tuple[Tensor, Tensor]]
# A collective of the engine: its name, its function, and its arguments.
Step = tuple[str, Callable[..., None], tuple[Any, ...]]

_AllreduceOptions = dist.AllreduceOptions
_SUM: Any = dist.ReduceOp.SUM


def _hold(group: dist.ProcessGroup, gloo: Any) -> None:
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    for device in dist.Backend.backend_capability["gradwire"]:
        group._register_backend(torch.device(device), kind, gloo)


def _describe(name: str, arguments: tuple[Any, ...]) -> str:
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    words = [f"from rank {a}" if type(a) is int else a for a in arguments if type(a) in (int, str)]
    if not tensors:
        return name
    share = min(tensors, key=Tensor.numel)
    contents = f"{share.numel()} x {str(share.dtype).removeprefix('torch.')}"
    return f"{name}({', '.join([contents, *words])})"


def _tensors_in(value: object) -> Tensors:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def _copied(value: object) -> object:
    """The caller may reuse its lists while a call waits its turn."""
    return [*map(_copied, value)] if isinstance(value, list) else value


def _gloos(name: str) -> Callable[..., Any]:
    """A method that is always Gloo's, and is overridden only to keep it in order."""
    return lambda self, *args, **kwargs: self._on_gloo(name, *args, **kwargs)


class GradwireGroup(dist.ProcessGroup):
    """What is not overridden here, such as send and receive, reaches the Gloo that it holds."""

    def __init__(self, group: Group, comm: Engine | Spanning, gloo: Any) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        # A plain group over the same Gloo. Our own base class would call the overrides again.
        self._rest = dist.ProcessGroup(group.store, group.rank, group.size)
        _hold(self, gloo)
        _hold(self._rest, gloo)
        self._comm, self._ordering = comm, Ordering(comm)
        self._guard = Guard(group, comm) if isinstance(comm, Spanning) else None
        self._sum_at_once = self._ordering.sum_at_once
        self._finished = Work([])
        self._calls = 0

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _fail(self, error: Any) -> None:
        self._comm.give_up(error)

    def getBackendName(self) -> str:
        return "gradwire"

    def get_group_store(self) -> dist.Store:
        return self._rest.get_group_store()

    def _on_gloo(self, name: str, *args: object, **kwargs: object) -> Any:
        self._calls += 1
        start = partial(getattr(self._rest, name), *map(_copied, args), **kwargs)
        on_cpu = all(tensor.is_cpu for tensor in _tensors_in(args))
        return self._ordering.run_on_gloo(start, _tensors_in(args[:1]), on_cpu)

    def _on_engine(
        self, steps: Sequence[Step], outputs: Tensors, opts: Any, stand_ins: Pairs = ()
    ) -> Work:
        """`stand_ins` pairs tensors with those that the steps use in their place."""
        self._calls += 1
        timeout = opts.timeout.total_seconds()  # negative unless the caller set one

        def job() -> None:
            usual = self._comm.timeout
            if timeout > 0:
                self._comm.set_timeout(timeout)
            try:
                for tensor, stand_in in stand_ins:
                    stand_in.copy_(tensor.data)
                for name, function, arguments in steps:
                    if self._guard is None:
                        function(*arguments)
                        continue
                    with self._guard.around(_describe(name, arguments)):
                        function(*arguments)
                for tensor, stand_in in stand_ins:
                    unpack(tensor, stand_in)
            finally:
                if timeout > 0:
                    with contextlib.suppress(UsageError):
                        self._comm.set_timeout(usual)

        return self._ordering.run(job, [*outputs], getattr(opts, "asyncOp", True))

    def _short_form(self, name: str, *args: object, **kwargs: object) -> Any:
        """Such as `allreduce(tensor)`. The base class fills in the rest, and calls us again."""
        return getattr(dist.ProcessGroup, name)(self, *args, **kwargs)

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None) -> Any:
        if type(opts) is not _AllreduceOptions:
            options: Any = _AllreduceOptions()
            options.reduceOp = next(each for each in (opts, op, _SUM) if each is not None)
            options.timeout = timeout or options.timeout
            return self.allreduce([tensors] if isinstance(tensors, Tensor) else [*tensors], options)
        if len(tensors) != 1:
            return self._on_gloo("allreduce", tensors, opts)
        # A blocking sum is the commonest call, and on a short tensor its time is all Python's.
        self._calls += 1
        if not opts.asyncOp and opts.reduceOp == _SUM and self._sum_at_once(tensors[0]):
            return self._finished
        self._calls -= 1
        return self._all_reduce_each("allreduce", tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        opts = opts or dist.AllreduceCoalescedOptions()
        return self._all_reduce_each("allreduce_coalesced", tensors, opts)

    def _all_reduce_each(self, name: str, tensors: Tensors, opts: Any) -> Any:
        operands = [reducing([tensor], opts) for tensor in tensors]
        if not operands or None in operands:
            return self._on_gloo(name, tensors, opts)
        found = [(views[0], op) for views, op in filter(None, operands)]
        stand_ins: Pairs = ()
        # Memory that they share, as tied weights do, would be summed twice.
        if len(found) > 1 and overlap([view for view, _ in found]):
            stand_ins = [(view, torch.empty_like(view)) for view, _ in found]
            found = [(pair[1], op) for pair, (_, op) in zip(stand_ins, found, strict=True)]
        steps = [("all_reduce", self._comm.all_reduce, arguments) for arguments in found]
        return self._on_engine(steps, tensors, opts, stand_ins)

    def broadcast(self, tensors: Any = None, opts: Any = None, *more: Any, **named: Any) -> Any:
        if type(tensors) is not list:
            given = [each for each in (tensors, opts) if each is not None]
            return self._short_form("broadcast", *given, *more, **named)
        opts = opts or dist.BroadcastOptions()
        views = moving(tensors)
        if views is None or len(views) != 1 or not 0 <= opts.rootRank < self._comm.size:
            return self._on_gloo("broadcast", tensors, opts)
        step = ("broadcast", self._comm.broadcast, (views[0], opts.rootRank))
        return self._on_engine([step], tensors, opts)

    def barrier(self, opts: Any = None, **named: Any) -> Any:
        if not isinstance(opts, dist.BarrierOptions):
            return self._short_form("barrier", timeout=named.get("timeout", opts))
        # Across hosts, the guard's own exchange is the barrier.
        wait = (lambda: None) if self._guard else self._comm.barrier
        return self._on_engine([("barrier", wait, ())], [], opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **named: Any) -> Any:
        if type(inputs) is not list:
            return self._short_form("allgather", outputs, inputs, named.get("timeout", opts))
        opts = opts or AllgatherOptions()
        single = len(outputs) == len(inputs) == 1 and len(outputs[0]) == self._comm.size
        views = moving([*inputs, *outputs[0]]) if single else None
        if views is None or not alike(views):
            return self._on_gloo("allgather", outputs, inputs, opts)
        step = ("all_gather", self._comm.all_gather_parts, (views[1:], views[0]))
        return self._on_engine([step], outputs[0], opts)

    def allgather_coalesced(self, lists: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        """`lists` has each rank's tensors."""
        opts = opts or AllgatherOptions()
        fits = len(lists) == self._comm.size and {*map(len, lists)} == {len(inputs)}
        columns = [moving(each) for each in zip(inputs, *lists, strict=True)] if fits else []
        if not columns or not all(views and alike(views) for views in columns):
            return self._on_gloo("allgather_coalesced", lists, inputs, opts)
        steps = [
            ("all_gather", self._comm.all_gather_parts, (views[1:], views[0]))
            for views in filter(None, columns)
        ]
        return self._on_engine(steps, [each for row in lists for each in row], opts)

    def _whole_and_share(self, whole: Tensor, share: Tensor) -> bool:
        return whole.dtype == share.dtype and whole.numel() == share.numel() * self._comm.size

    def _gather_flat(self, wholes: Tensors, shares: Tensors, opts: Any) -> Work | None:
        steps: list[Step] = []
        for pair in zip(wholes, shares, strict=True):
            views = moving(pair)
            if views is None or not self._whole_and_share(*pair):
                return None
            steps.append(("all_gather", self._comm.all_gather, (*views,)))
        return self._on_engine(steps, wholes, opts) if steps else None

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or AllgatherOptions()
        work = self._gather_flat([output], [input], opts)
        return work or self._on_gloo("_allgather_base", output, input, opts)

    def allgather_into_tensor_coalesced(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Any:
        opts = opts or AllgatherOptions()
        work = self._gather_flat(outs, ins, opts)
        return work or self._on_gloo("allgather_into_tensor_coalesced", outs, ins, opts)

    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, *more: Any, **named: Any
    ) -> Any:
        if type(outputs) is not list:
            given = [] if opts is None else [opts]
            return self._short_form("reduce_scatter", outputs, inputs, *given, *more, **named)
        opts = opts or dist.ReduceScatterOptions()
        single = len(outputs) == len(inputs) == 1 and len(inputs[0]) == self._comm.size
        found = reducing([*outputs, *inputs[0]], opts) if single else None
        if found is None or not alike(found[0]):
            return self._on_gloo("reduce_scatter", outputs, inputs, opts)
        (share, *parts), op = found
        step = ("reduce_scatter", self._comm.reduce_scatter_parts, (share, parts, op))
        return self._on_engine([step], outputs, opts)

    def _scatter_flat(self, shares: Tensors, wholes: Tensors, opts: Any) -> Work | None:
        steps: list[Step] = []
        for share, whole in zip(shares, wholes, strict=True):
            found = reducing([share, whole], opts)
            if found is None or not self._whole_and_share(whole, share):
                return None
            steps.append(("reduce_scatter", self._comm.reduce_scatter, (*found[0], found[1])))
        return self._on_engine(steps, shares, opts) if steps else None

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        work = self._scatter_flat([output], [input], opts)
        return work or self._on_gloo("_reduce_scatter_base", output, input, opts)

    def reduce_scatter_tensor_coalesced(self, outs: Tensors, ins: Tensors, opts: Any = None) -> Any:
        opts = opts or dist.ReduceScatterOptions()
        work = self._scatter_flat(outs, ins, opts)
        return work or self._on_gloo("reduce_scatter_tensor_coalesced", outs, ins, opts)

    reduce, gather, scatter = _gloos("reduce"), _gloos("gather"), _gloos("scatter")
    alltoall, alltoall_base = _gloos("alltoall"), _gloos("alltoall_base")

    # Their names from torch 2.13 on.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    gather_single = _gloos("gather_single")

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        timeout = timeout or timedelta(seconds=self._comm.timeout)
        self._ordering.drain(timeout)
        self._rest.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[attr-defined]

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.set_timeout(timeout.total_seconds())
        self._rest.set_timeout(timeout)

    def shutdown(self) -> None:
        self._ordering.close(self._comm.timeout)
        self._rest.shutdown()

    def abort(self) -> None:
        self._ordering.close(0)
        self._rest.abort()
