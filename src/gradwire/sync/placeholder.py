"""What `.grad` holds under `ps`, where no rank has the whole gradient."""

from typing import Any

import torch
from torch import Tensor

from gradwire.errors import UsageError


class Placeholder(Tensor):
    """A gradient's shape with no values. This rank's own would silently give a wrong norm."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def like(cls, parameter: Tensor) -> Tensor:
        shape, strides = parameter.shape, parameter.stride()
        return Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=parameter.dtype, device=parameter.device
        )

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise UsageError(
            "with the strategy ps no rank holds a whole gradient, so .grad cannot be used; "
            "clip with optimizer.clip_grad_norm_(max_norm), clear with optimizer.zero_grad(), "
            "or use strategy='allreduce'"
        )

    # Assigning to it would go past the dispatcher, and change nothing.
    data = property(
        lambda _: Placeholder.__torch_dispatch__(), lambda *_: Placeholder.__torch_dispatch__()
    )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that is spread over the ranks>"
