"""Holds the helpers for tensors and optimizers that all strategies use."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.base import Comm
from gradwire.comm.wire import QUANTIZED_BITS


def view_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """Returns a view of `flat` with the parameter's shape and memory format."""
    if parameter.dim() < 2:
        return flat.view(parameter.shape)
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def broadcast_coalesced(comm: Comm, tensors: Sequence[Tensor], root: int, pack_bytes: int) -> None:
    """Broadcasts tensors in place, joined into packs of one dtype and about `pack_bytes` each."""
    packs: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = {}
    offset = 0
    for tensor in tensors:
        offset += tensor.nbytes
        packs.setdefault((tensor.dtype, tensor.device, offset // pack_bytes), []).append(tensor)
    for pack in packs.values():
        flat = torch.cat([each.reshape(-1) for each in pack]).to(comm.device)
        comm.broadcast(flat.view(torch.uint8), root)
        if comm.rank != root:
            parts = zip(flat.split([each.numel() for each in pack]), pack, strict=True)
            torch._foreach_copy_(pack, [part.view(each.shape) for part, each in parts])


def group_indices(optimizer: Optimizer) -> dict[Tensor, int]:
    """Maps each of the optimizer's parameters to the index of its parameter group."""
    return {p: n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}


def clip_grads(optimizer: Optimizer, max_norm: float) -> Tensor:
    """Clips the gradients of the optimizer's parameters, and returns their norm before clipping.

    The module's other parameters are left out. The optimizer's `zero_grad` does not clear their
    gradients, so those keep growing.
    """
    return torch.nn.utils.clip_grad_norm_([*group_indices(optimizer)], max_norm)


def match_layouts(optimizer: Optimizer) -> None:
    """Gives the optimizer's state the memory layout of its parameters.

    Fused kernels pair elements by their order in memory, whatever the strides say.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def move_state_to_devices(optimizer: Optimizer) -> None:
    """Moves state that `ps` has consolidated on the CPU back to its parameters' devices."""
    for parameter in (each for each in group_indices(optimizer) if not each.is_cpu):
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.numel() > 1:
                state[key] = value.to(parameter.device)


def by_dtype(parameters: Sequence[Tensor]) -> dict[torch.dtype, dict[int, int]]:
    """Maps each dtype to its parameters' element counts, by index. A bucket holds one dtype."""
    found: dict[torch.dtype, dict[int, int]] = {}
    for index, parameter in enumerate(parameters):
        found.setdefault(parameter.dtype, {})[index] = parameter.numel()
    return found


def wire_dtype(wire: str | None, dtype: torch.dtype) -> torch.dtype | None:
    """Returns the 16-bit dtype to send in, or None if `wire` is none or `dtype` is no wider."""
    is_float = wire and wire not in QUANTIZED_BITS
    return getattr(torch, str(wire)) if is_float and dtype.itemsize > 2 else None
