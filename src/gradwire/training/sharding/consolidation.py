"""Gathers an optimizer's state from the ranks that hold its pieces.

Each piece is received straight into its place in the whole state, so gathering takes little more
memory than its result. That is on the CPU, since it may well not fit a GPU.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gradwire.comm.tensors import flat_view
from gradwire.training.comm_context import CommContext
from gradwire.training.tensors import broadcast_coalesced

# The keys of the state that is one number for a whole parameter.
SCALAR_KEYS = ("step", "mu_product", "eta", "mu")
# Small pieces share one broadcast and large ones take several, each of about this size.
_MESSAGE_BYTES = 2**20


class StatePiece(NamedTuple):
    """Describes the part of `optimizer.state[parameters[parameter]][key]` that one rank holds."""

    parameter: int
    # The position of its first element in the parameter's memory, or None if it is not split.
    start: int | None
    key: str
    dtype: str
    shape: tuple[int, ...]
    # Most optimizers keep their counts on the CPU, but fused ones keep them on the GPU.
    on_cpu: bool


def gather_state(
    context: CommContext, parameters: list[Tensor], own: dict[StatePiece, Tensor]
) -> dict[int, dict[str, Tensor]]:
    """Returns each parameter's whole state, by its index, given this rank's pieces.

    All ranks must call it, inside `context.run`.
    """
    state: dict[int, dict[str, Tensor]] = {}
    for root, pieces in enumerate(context.calls.gather_json([*own])):
        destinations = [
            _destination_of(
                piece, parameters[piece.parameter], state.setdefault(piece.parameter, {})
            )
            for piece in map(StatePiece._make, pieces)
        ]
        if root == context.comm.rank:
            for destination, value in zip(destinations, own.values(), strict=True):
                destination.copy_(value.detach())
        as_bytes = [flat_view(destination).view(torch.uint8) for destination in destinations]
        parts = [part for each in as_bytes for part in each.split(_MESSAGE_BYTES)]
        broadcast_coalesced(context.comm, parts, root, _MESSAGE_BYTES)
    return state


def _destination_of(piece: StatePiece, parameter: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Returns the contiguous part of the parameter's whole `state` in which the piece belongs."""
    dtype = getattr(torch, piece.dtype.removeprefix("torch."))
    if piece.start is None or piece.key in SCALAR_KEYS:
        device = "cpu" if piece.on_cpu or math.prod(piece.shape) > 1 else parameter.device
        state[piece.key] = torch.empty(piece.shape, dtype=dtype, device=device)
        return state[piece.key]
    if piece.key not in state:
        state[piece.key] = torch.empty_like(parameter, dtype=dtype, device="cpu")
    return flat_view(state[piece.key])[piece.start : piece.start + piece.shape[0]]
