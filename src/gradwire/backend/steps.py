"""Translates `c10d` operators into the engine's collectives.

Each function returns None for a call that the engine cannot carry. The answer depends only on what
all ranks have in common, so all of them choose alike.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.backend.operands import alike, moving, reducing
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.base import Comm
from gradwire.comm.tensors import overlap

Tensors = list[Tensor]


class Step(NamedTuple):
    """One collective of the engine."""

    name: str
    function: Callable[..., None]
    arguments: tuple[Any, ...]

    def describe(self) -> str:
        """Returns the text that ranks on different hosts compare, to check that they agree."""
        tensors = [each for each in self.arguments if isinstance(each, Tensor)]
        if not tensors:
            return self.name
        share = min(tensors, key=Tensor.numel)
        words = [f"{share.numel()} x {str(share.dtype).removeprefix('torch.')}"]
        words += [f"from rank {each}" for each in self.arguments if type(each) is int]
        words += [each for each in self.arguments if type(each) is str]
        return f"{self.name}({', '.join(words)})"


class EngineCall(NamedTuple):
    """What the engine does for one operator."""

    steps: list[Step]
    outputs: Tensors
    # Pairs of a tensor and the copy that the steps use in its place.
    copies: Sequence[tuple[Tensor, Tensor]] = ()


def all_reduce(comm: Comm, tensors: Tensors, op: int) -> EngineCall | None:
    operands = [reducing([tensor], op) for tensor in tensors]
    if not operands or None in operands:
        return None
    found = [(views[0], name) for views, name in filter(None, operands)]
    copies = []
    # Memory that they share, as tied weights do, would be summed twice.
    if len(found) > 1 and overlap([view for view, _ in found]):
        copies = [(view, torch.empty_like(view)) for view, _ in found]
        found = [(copy, name) for (_, copy), (_, name) in zip(copies, found, strict=True)]
    steps = [Step("all_reduce", comm.all_reduce, arguments) for arguments in found]
    return EngineCall(steps, tensors, copies)


def _broadcast(comm: Comm, tensors: Tensors, root: int) -> EngineCall | None:
    views = moving(tensors)
    if views is None or len(views) != 1 or not 0 <= root < comm.size:
        return None
    return EngineCall([Step("broadcast", comm.broadcast, (views[0], root))], tensors)


def _barrier(comm: Comm) -> EngineCall:
    # Across hosts, the exchange by which the ranks agree on each call is the barrier.
    wait = (lambda: None) if isinstance(comm, HierarchicalComm) else comm.barrier
    return EngineCall([Step("barrier", wait, ())], [])


def _all_gather_lists(comm: Comm, rows: list[Tensors], shares: Tensors) -> EngineCall | None:
    """`rows` has a list for each rank, which receives that rank's `shares`."""
    if not shares or len(rows) != comm.size or {*map(len, rows)} != {len(shares)}:
        return None
    steps = []
    for column in zip(shares, *rows, strict=True):
        views = moving(column)
        if views is None or not alike(views):
            return None
        steps.append(Step("all_gather", comm.all_gather_parts, (views[1:], views[0])))
    return EngineCall(steps, [each for row in rows for each in row])


def _holds_all_shares(comm: Comm, whole: Tensor, share: Tensor) -> bool:
    return whole.dtype == share.dtype and whole.numel() == share.numel() * comm.size


def _all_gather_flat(comm: Comm, wholes: Tensors, shares: Tensors) -> EngineCall | None:
    steps = []
    for whole, share in zip(wholes, shares, strict=True):
        views = moving([whole, share])
        if views is None or not _holds_all_shares(comm, whole, share):
            return None
        steps.append(Step("all_gather", comm.all_gather, (*views,)))
    return EngineCall(steps, wholes) if steps else None


def _reduce_scatter_list(comm: Comm, share: Tensor, parts: Tensors, op: int) -> EngineCall | None:
    found = reducing([share, *parts], op) if len(parts) == comm.size else None
    if found is None or not alike(found[0]):
        return None
    views, name = found
    step = Step("reduce_scatter", comm.reduce_scatter_parts, (views[0], views[1:], name))
    return EngineCall([step], [share])


def _reduce_scatter_flat(
    comm: Comm, shares: Tensors, wholes: Tensors, op: int
) -> EngineCall | None:
    steps = []
    for share, whole in zip(shares, wholes, strict=True):
        found = reducing([share, whole], op)
        if found is None or not _holds_all_shares(comm, whole, share):
            return None
        steps.append(Step("reduce_scatter", comm.reduce_scatter, (*found[0], found[1])))
    return EngineCall(steps, shares) if steps else None


def engine_call(operator: str, arguments: dict[str, Any], comm: Comm) -> EngineCall | None:
    """Returns what the engine does for a `c10d` operator with these arguments."""
    # An operator's outputs come first, and then its inputs if they are other tensors.
    first, second, *_ = arguments.values()
    op = arguments["reduce_op"].op() if "reduce_op" in arguments else -1
    match operator:
        case "allreduce_" if len(first) == 1:
            return all_reduce(comm, first, op)
        case "allreduce_coalesced_":
            return all_reduce(comm, first, op)
        case "broadcast_":
            return _broadcast(comm, first, arguments["root_rank"])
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
