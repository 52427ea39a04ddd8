"""Translates `c10d` operators into the engine's collectives.

Each function returns None for a call that the engine cannot carry. The answer depends only on what
all ranks have in common, so all of them choose alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.backend.operands import same_numel, tensors_in, views_for_copy, views_for_reduction
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.base import Comm
from gradwire.comm.tensors import any_overlap, split_evenly

Tensors = list[Tensor]


class Step(NamedTuple):
    """Holds one call of a `Comm` collective, with its arguments."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def describe(self) -> str:
        """Returns the text that ranks on different hosts compare, to check that they agree."""
        tensors = [arg for arg in self.arguments if isinstance(arg, Tensor)]
        if not tensors:
            return self.name
        share = min(tensors, key=Tensor.numel)
        words = [f"{share.numel()} x {str(share.dtype).removeprefix('torch.')}"]
        words += [arg for arg in self.arguments if type(arg) is str]
        direction = "to" if self.name == "reduce" else "from"
        words += [f"{direction} rank {arg}" for arg in self.arguments if type(arg) is int]
        return f"{self.name}({', '.join(words)})"


class EngineCall(NamedTuple):
    """Holds the steps that the engine runs for one operator, and the tensors that they write."""

    steps: list[Step]
    outputs: Tensors
    # Pairs of a tensor and the copy that the steps use in its place.
    copies: Sequence[tuple[Tensor, Tensor]] = ()


def all_reduce(comm: Comm, tensors: Tensors, op: int) -> EngineCall | None:
    """Returns one all-reduce for each tensor. `op` is the number of a `ReduceOp`."""
    operands = [views_for_reduction([tensor], op) for tensor in tensors]
    if not operands or None in operands:
        return None
    calls = [(views[0], name) for views, name in filter(None, operands)]
    copies = []
    # Memory that two tensors share, as tied weights do, would be summed twice without copies.
    if len(calls) > 1 and any_overlap([view for view, _ in calls]):
        copies = [(view, torch.empty_like(view)) for view, _ in calls]
        calls = [(copy, name) for (_, copy), (_, name) in zip(copies, calls, strict=True)]
    steps = [Step("all_reduce", comm.all_reduce, arguments) for arguments in calls]
    return EngineCall(steps, tensors, copies)


def _broadcast(comm: Comm, tensors: Tensors, root: int) -> EngineCall | None:
    views = views_for_copy(tensors)
    if views is None or len(views) != 1 or not 0 <= root < comm.size:
        return None
    return EngineCall([Step("broadcast", comm.broadcast, (views[0], root))], tensors)


def _reduce(comm: Comm, tensors: Tensors, root: int, op: int) -> EngineCall | None:
    operands = views_for_reduction(tensors, op)
    if operands is None or len(tensors) != 1 or not 0 <= root < comm.size:
        return None
    (view,), name = operands
    return EngineCall([Step("reduce", comm.reduce, (view, root, name))], tensors)


def _rooted_views(comm: Comm, shares: Tensors, lists: list[Tensors], root: int) -> Tensors | None:
    """Returns the views of a gather's or a scatter's share, and on the root of its parts too."""
    parts = lists[0] if lists else []
    if len(shares) != 1 or len(parts) != comm.size * (comm.rank == root) or len(lists) > 1:
        return None
    return views_for_copy([*shares, *parts]) if 0 <= root < comm.size else None


def _gather(comm: Comm, lists: list[Tensors], shares: Tensors, root: int) -> EngineCall | None:
    if (views := _rooted_views(comm, shares, lists, root)) is None:
        return None
    step = Step("gather", comm.gather_parts, (views[1:], views[0], root))
    return EngineCall([step], [part for parts in lists for part in parts])


def _scatter(comm: Comm, shares: Tensors, lists: list[Tensors], root: int) -> EngineCall | None:
    if (views := _rooted_views(comm, shares, lists, root)) is None:
        return None
    return EngineCall([Step("scatter", comm.scatter_parts, (views[0], views[1:], root))], shares)


def _all_to_all_lists(comm: Comm, outputs: Tensors, inputs: Tensors) -> EngineCall | None:
    views = views_for_copy([*outputs, *inputs])
    if views is None or not len(outputs) == len(inputs) == comm.size:
        return None
    step = Step("all_to_all", comm.all_to_all_parts, (views[: comm.size], views[comm.size :]))
    return EngineCall([step], outputs)


def _split_rows(tensor: Tensor, sizes: list[int], ranks: int) -> Tensors:
    """Cuts a tensor into parts with these numbers of rows, or by default evenly.

    Returns no parts if the sizes do not fit the tensor.
    """
    if not sizes and tensor.is_contiguous() and tensor.numel() % ranks == 0:
        return split_evenly(tensor, ranks)  # as Gloo does, whatever the number of rows
    rows = len(tensor) if tensor.dim() else -1
    sizes = sizes or [rows // ranks] * ranks
    return [*tensor.data.split_with_sizes(sizes)] if sum(sizes) == rows and min(sizes) >= 0 else []


def _all_to_all_flat(comm: Comm, arguments: dict[str, Any]) -> EngineCall | None:
    outputs, inputs = (
        _split_rows(arguments[side], arguments[f"{side}_split_sizes"], comm.size)
        for side in ("output", "input")
    )
    call = _all_to_all_lists(comm, outputs, inputs)
    return call and call._replace(outputs=[arguments["output"]])


def _barrier(comm: Comm) -> EngineCall:
    # Across hosts, the exchange by which the ranks agree on each call is the barrier.
    wait = (lambda: None) if isinstance(comm, HierarchicalComm) else comm.barrier
    return EngineCall([Step("barrier", wait, ())], [])


def _all_gather_lists(comm: Comm, rows: list[Tensors], shares: Tensors) -> EngineCall | None:
    """Returns one all-gather for each share. `rows[r]` receives the `shares` of rank r."""
    if not shares or len(rows) != comm.size or {*map(len, rows)} != {len(shares)}:
        return None
    steps = []
    for column in zip(shares, *rows, strict=True):
        views = views_for_copy(column)
        if views is None or not same_numel(views):
            return None
        steps.append(Step("all_gather", comm.all_gather_parts, (views[1:], views[0])))
    return EngineCall(steps, [tensor for row in rows for tensor in row])


def _holds_all_shares(comm: Comm, whole: Tensor, share: Tensor) -> bool:
    return whole.dtype == share.dtype and whole.numel() == share.numel() * comm.size


def _all_gather_flat(comm: Comm, wholes: Tensors, shares: Tensors) -> EngineCall | None:
    """Returns one all-gather for each share, into a single tensor that holds every rank's."""
    steps = []
    for whole, share in zip(wholes, shares, strict=True):
        views = views_for_copy([whole, share])
        if views is None or not _holds_all_shares(comm, whole, share):
            return None
        steps.append(Step("all_gather", comm.all_gather, (*views,)))
    return EngineCall(steps, wholes) if steps else None


def _reduce_scatter_list(comm: Comm, share: Tensor, parts: Tensors, op: int) -> EngineCall | None:
    """Returns a reduce-scatter whose input is a list with one tensor for each rank."""
    operands = views_for_reduction([share, *parts], op) if len(parts) == comm.size else None
    if operands is None or not same_numel(operands[0]):
        return None
    views, name = operands
    step = Step("reduce_scatter", comm.reduce_scatter_parts, (views[0], views[1:], name))
    return EngineCall([step], [share])


def _reduce_scatter_flat(
    comm: Comm, shares: Tensors, wholes: Tensors, op: int
) -> EngineCall | None:
    """Returns one reduce-scatter for each share, from a single tensor that holds every rank's."""
    steps = []
    for share, whole in zip(shares, wholes, strict=True):
        operands = views_for_reduction([share, whole], op)
        if operands is None or not _holds_all_shares(comm, whole, share):
            return None
        steps.append(Step("reduce_scatter", comm.reduce_scatter, (*operands[0], operands[1])))
    return EngineCall(steps, shares) if steps else None


def _cannot_add(comm: Comm, operator: str, tensors: Tensors) -> bool:
    """Returns whether torch would have to add a dtype for which it has no arithmetic.

    Between hosts, the core does the sums only of an all-reduce.
    """
    in_torch = isinstance(comm, HierarchicalComm) and not operator.startswith("allreduce")
    return in_torch and any(t.dtype in (torch.uint16, torch.uint32, torch.uint64) for t in tensors)


def engine_call(operator: str, arguments: dict[str, Any], comm: Comm) -> EngineCall | None:
    """Returns what the engine does for a `c10d` operator with these arguments."""
    # An operator's outputs come first, and then its inputs if they are other tensors.
    first, second, *_ = arguments.values()
    op = arguments["reduce_op"].op() if "reduce_op" in arguments else -1
    if op >= 0 and _cannot_add(comm, operator, tensors_in(first)):
        return None
    match operator:
        case "allreduce_" if len(first) == 1:
            return all_reduce(comm, first, op)
        case "allreduce_coalesced_":
            return all_reduce(comm, first, op)
        case "broadcast_":
            return _broadcast(comm, first, arguments["root_rank"])
        case "reduce_":
            return _reduce(comm, first, arguments["root_rank"], op)
        case "gather_":
            return _gather(comm, first, second, arguments["root_rank"])
        case "scatter_":
            return _scatter(comm, first, second, arguments["root_rank"])
        case "alltoall_":
            return _all_to_all_lists(comm, first, second)
        case "alltoall_base_":
            return _all_to_all_flat(comm, arguments)
        case "barrier":
            return _barrier(comm)
        case "allgather_" if len(first) == len(second) == 1:
            return _all_gather_lists(comm, [[part] for part in first[0]], second)
        case "allgather_coalesced_":
            return _all_gather_lists(comm, first, second)
        case "_allgather_base_":
            return _all_gather_flat(comm, [first], [second])
        case "allgather_into_tensor_coalesced_":
            return _all_gather_flat(comm, first, second)
        case "reduce_scatter_" if len(first) == len(second) == 1:
            return _reduce_scatter_list(comm, first[0], second[0], op)
        case "_reduce_scatter_base_":
            return _reduce_scatter_flat(comm, [first], [second], op)
        case "reduce_scatter_tensor_coalesced_":
            return _reduce_scatter_flat(comm, first, second, op)
    return None
