"""Compares an optimizer's settings, such as its learning rate, between the ranks."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import UsageError
from gradwire.training.comm_context import CommContext

# These choose the kernel, and not the result.
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "differentiable")
# Other optimizers may keep a rank's own values in their groups. A setting of theirs that is not
# listed here shows in the weights one step later.
_COMMON_KEYS = ("lr", "momentum", "dampening", "weight_decay", "betas", "eps", "maximize")
# The relative difference that counts as rounding, as when a learning rate was sent in float32.
_ROUNDING = 1e-6


def _numbers(value: Any) -> list[float]:
    """Returns the numbers in a setting, such as the two of `betas`, as a flat list."""
    if type(value) in (float, int, bool):
        return [float(value)]
    if isinstance(value, tuple | list):
        return [number for each in value for number in _numbers(each)]
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return [float(value)]
    return []


def _keys_of(optimizer: Optimizer) -> Sequence[str]:
    """Returns the names of the settings that are compared for this optimizer."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return [key for key in optimizer.defaults if key not in _KERNEL_CHOICES]
    return _COMMON_KEYS


def settings_checksum(optimizer: Optimizer) -> int:
    """Returns a number that is the same on ranks whose settings are."""
    keys = _keys_of(optimizer)
    values = [group.get(key) for group in optimizer.param_groups for key in keys]
    # Reading a GPU's tensor would stall the host. A difference there shows in the weights.
    return hash(tuple(_numbers([each for each in values if getattr(each, "is_cpu", True)])))


def _settings_of(optimizer: Optimizer) -> list[tuple[int, str, list[float]]]:
    """Returns each setting's parameter group, its name, and the numbers in it."""
    return [
        (number, key, _numbers(group.get(key)))
        for number, group in enumerate(optimizer.param_groups)
        for key in _keys_of(optimizer)
    ]


def _is_close(ours: list[float], theirs: list[float]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=_ROUNDING) for a, b in pairs)


def reconcile_settings(context: CommContext, optimizer: Optimizer) -> None:
    """Takes rank 0's settings where they differ only by rounding, and otherwise raises."""
    by_rank = context.gather_json(own := _settings_of(optimizer))
    for rank, theirs in enumerate(by_rank):
        for (group, key, a), (_, _, b) in zip(by_rank[0], theirs, strict=True):
            if not _is_close(a, b):
                first, other = (", ".join(f"{x:.9g}" for x in each) for each in (a, b))
                raise UsageError(
                    f"the replicas would drift apart: rank {context.group.name_of(0)} has "
                    f"{key}={first} in parameter group {group}, but rank "
                    f"{context.group.name_of(rank)} has {key}={other}; set it alike on every rank, "
                    "and give a scheduler such as ReduceLROnPlateau a loss that is averaged"
                )
    for (group, key, ours), (_, _, reference) in zip(own, by_rank[0], strict=True):
        if ours != reference:
            settings = optimizer.param_groups[group]
            if isinstance(settings[key], Tensor):
                settings[key].data.fill_(reference[0])
            else:
                settings[key] = tuple(reference) if len(reference) > 1 else reference[0]
