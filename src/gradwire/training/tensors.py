"""Small helpers for parameters and optimizers, which all strategies use."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer


def laid_out_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """`flat` with the parameter's shape, and its order in memory, such as channels last."""
    if parameter.dim() < 2:
        return flat.view(parameter.shape)
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def groups_of(optimizer: Optimizer) -> dict[Tensor, int]:
    """The optimizer's parameters, each with the number of its group."""
    return {p: n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}


def clip_own(optimizer: Optimizer, max_norm: float) -> Tensor:
    """The gradients of a module's other parameters pile up, as its `zero_grad` leaves them."""
    return torch.nn.utils.clip_grad_norm_([*groups_of(optimizer)], max_norm)


def match_state_layout(optimizer: Optimizer) -> None:
    """Gives the optimizer's state the memory layout of its parameters.

    Fused kernels pair elements by their order in memory, whatever the strides say.
    """
    for parameter, state in optimizer.state.items():
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, Tensor) and value.dim() > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def by_type(parameters: Sequence[Tensor]) -> dict[torch.dtype, dict[int, int]]:
    """The elements of each parameter, by its number. A bucket holds one type."""
    found: dict[torch.dtype, dict[int, int]] = {}
    for index, parameter in enumerate(parameters):
        found.setdefault(parameter.dtype, {})[index] = parameter.numel()
    return found


def wire_for(wire: str | None, dtype: torch.dtype) -> torch.dtype | None:
    return getattr(torch, wire) if wire and dtype.itemsize > 2 else None
