"""Gathers an optimizer's state from the ranks that hold its pieces.

Each piece is received straight into its place in the whole state, so gathering takes little more
memory than its result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from gradwire.comm.base import Comm
from gradwire.comm.tensors import flat_view

# The keys of the state that is one number for a whole parameter.
SCALARS = ("step", "mu_product", "eta", "mu")
# Small pieces share one broadcast and large ones take several, each of about this size.
_MESSAGE_BYTES = 2**20


class StatePiece(NamedTuple):
    """The part of `optimizer.state[parameters[parameter]][key]` that one rank holds."""

    parameter: int
    # The position of its first element in the parameter's memory, or None if it is not split.
    start: int | None
    key: str
    value: Tensor


class _Description(msgspec.Struct, array_like=True):
    """What the other ranks must know of a piece in order to make room for it."""

    parameter: int
    start: int | None
    key: str
    dtype: str
    shape: list[int]
    # Most optimizers keep their counts on the CPU, but fused ones keep them on the GPU.
    on_cpu: bool


def gather_state(
    comm: Comm, parameters: list[Tensor], own: list[StatePiece]
) -> dict[Tensor, dict[str, Tensor]]:
    """Returns every parameter's whole state, given this rank's pieces. It is a collective call."""
    state: dict[Tensor, dict[str, Tensor]] = {}
    for root in range(comm.size):
        places = []
        for piece in _broadcast_descriptions(comm, own, root):
            parameter = parameters[piece.parameter]
            places.append(_make_room(piece, parameter, state.setdefault(parameter, {})))
        if root == comm.rank:
            for place, each in zip(places, own, strict=True):
                place.copy_(each.value.detach())
        for message in _messages(places):
            _broadcast_into(comm, message, root)
    return state


def _broadcast_descriptions(comm: Comm, own: list[StatePiece], root: int) -> list[_Description]:
    data = b""
    if root == comm.rank:
        data = msgspec.msgpack.encode(
            [
                _Description(parameter, start, key, str(value.dtype), [*value.shape], value.is_cpu)
                for parameter, start, key, value in own
            ]
        )
    length = torch.tensor([len(data)], device=comm.device)
    comm.broadcast(length, root)
    memory = torch.frombuffer(bytearray(data or int(length)), dtype=torch.uint8).to(comm.device)
    comm.broadcast(memory, root)
    return msgspec.msgpack.decode(memory.cpu().numpy().tobytes(), type=list[_Description])


def _make_room(piece: _Description, parameter: Tensor, state: dict[str, Tensor]) -> Tensor:
    """Returns the contiguous part of the parameter's whole `state` in which the piece belongs."""
    dtype = getattr(torch, piece.dtype.removeprefix("torch."))
    if piece.start is None or piece.key in SCALARS:
        device = "cpu" if piece.on_cpu else parameter.device
        state[piece.key] = torch.empty(piece.shape, dtype=dtype, device=device)
        return state[piece.key]
    if piece.key not in state:
        state[piece.key] = torch.empty_like(parameter, dtype=dtype)
    return flat_view(state[piece.key])[piece.start : piece.start + piece.shape[0]]


def _messages(places: list[Tensor]) -> Iterator[list[Tensor]]:
    """Groups the bytes of the tensors, as views, into one list for each broadcast."""
    message: list[Tensor] = []
    size = 0
    for place in places:
        for part in flat_view(place).view(torch.uint8).split(_MESSAGE_BYTES):
            message.append(part)
            size += len(part)
            if size >= _MESSAGE_BYTES:
                yield message
                message, size = [], 0
    if size:
        yield message


def _broadcast_into(comm: Comm, parts: list[Tensor], root: int) -> None:
    joined = torch.cat([part.to(comm.device) for part in parts])
    comm.broadcast(joined, root)
    if root != comm.rank:
        for part, received in zip(parts, joined.split([*map(len, parts)]), strict=True):
            part.copy_(received)
