"""Defines what `.grad` holds under the parameter server, where no rank has a whole gradient."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from gradwire.errors import UsageError


def _refuse() -> NoReturn:
    raise UsageError(
        "with the strategy ps no rank holds a whole gradient, so .grad cannot be used; "
        "clip with optimizer.clip_grad_norm_(max_norm), clear with optimizer.zero_grad(), "
        "or use strategy='allreduce'"
    )


class Placeholder(Tensor):
    """Has a gradient's shape but no values, and raises a UsageError when it is read.

    Leaving this rank's own gradient in `.grad` would silently give a wrong norm. A placeholder
    allows only what `nn.Module` does to every `.grad`: zeroing it, and converting it with `to`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    # Is called with "zeroed" or "converted". It also identifies the gradient that this stands for.
    notify: Callable[[str], None]

    @classmethod
    def like(cls, tensor: Tensor, notify: Callable[[str], None]) -> "Placeholder":
        placeholder: Any = Tensor._make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        placeholder.notify = notify
        return placeholder  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.zero_.default:
            args[0].notify("zeroed")
            return args[0]
        if operator is not torch.ops.aten._to_copy.default:
            _refuse()
        old = args[0]
        dtype, device = kwargs.get("dtype") or old.dtype, kwargs.get("device") or old.device
        converted: Any = Tensor._make_wrapper_subclass(cls, old.shape, dtype=dtype, device=device)
        converted.notify = old.notify
        return converted

    def _set_data(self, value: Tensor) -> None:
        """Checks an assignment to `.data`, which bypasses the dispatcher and would be lost."""
        if not isinstance(value, Placeholder) or value.notify is not self.notify:
            _refuse()
        if value is not self:
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.notify("converted")

    data = property(lambda _: _refuse(), _set_data)

    def share_memory_(self) -> "Placeholder":
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that is spread over the ranks>"
