"""Finds the factor by which a `GradScaler` has multiplied the loss of the current backward pass.

torch tells neither an optimizer nor a DDP hook, and a training framework keeps its scaler to
itself. So `GradScaler.scale` is wrapped, to note which scaler was used last.
"""

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

_last_used: weakref.ref[GradScaler] | None = None


@functools.cache
def follow_grad_scalers() -> None:
    """Makes `current_loss_scale` work from here on."""
    original = GradScaler.scale

    @functools.wraps(original)
    def scale(self: GradScaler, outputs: Any) -> Any:
        global _last_used
        if self.is_enabled():
            _last_used = weakref.ref(self)
        return original(self, outputs)

    GradScaler.scale = scale  # type: ignore[method-assign]


def current_loss_scale() -> Tensor | None:
    """Returns a copy of the scale, without waiting for its device, or None with no scaler."""
    scaler = _last_used() if _last_used else None
    return None if scaler is None or scaler._scale is None else scaler._scale.reshape(()).clone()
