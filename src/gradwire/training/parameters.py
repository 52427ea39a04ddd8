"""Detects changes to the trainable parameters after their optimizer was wrapped."""

import torch
from torch import Tensor

from gradwire.training.sharding.placeholder import Placeholder


def _metadata_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class WrappedParameters:
    """Remembers the shapes, types and devices for which the buckets were made."""

    def __init__(self, named: dict[str, Tensor]) -> None:
        self._names, self._parameters = [*named], [*named.values()]
        self._metadata = [*map(_metadata_of, self._parameters)]
        self._implementations = [each._cdata for each in self._parameters]

    def change_in(self, index: int) -> str | None:
        """Returns an error message if a parameter's shape, type or device has changed."""
        before, now = self._metadata[index], _metadata_of(self._parameters[index])
        if now == before:
            return None
        was, new = (f"{[*shape]} x {dtype} on {device}" for shape, dtype, device in (before, now))
        return (
            f"{self._names[index]} has changed its type or shape, from {was} to {new}; do that "
            "before wrapping, or make a new optimizer and wrap that"
        )

    def any_change(self) -> str | None:
        """Returns the error message for the first parameter that has changed, if any has."""
        return next(filter(None, map(self.change_in, range(len(self._metadata)))), None)

    def usable(self, index: int, gradient: Tensor) -> Tensor | str:
        """Returns a parameter's gradient in its bucket's type, or why it cannot be averaged."""
        name, (shape, dtype, device) = self._names[index], self._metadata[index]
        if gradient.layout != torch.strided:
            return (
                f"{name} has a sparse gradient; make its layer with sparse=False, "
                "or use DistributedDataParallel"
            )
        if type(gradient) is Placeholder:
            return (
                f"the .grad of {name} is a placeholder of the strategy ps, and not its own; keep "
                "no .grad for later, and delete an earlier wrapper of the module and its schedulers"
            )
        if gradient.shape != shape or gradient.device != device:
            differs = f"the .grad of {name} differs from it in shape or device; convert it back"
            return self.change_in(index) or differs
        if gradient.dtype == dtype:
            return gradient
        return self.change_in(index) or gradient.to(dtype)  # its grad_dtype allows another type

    def rehook_swapped(self) -> list[int]:
        """Restores the hooks of parameters that `swap_tensors` has replaced. Returns their indices.

        With torch's `set_swap_module_params_on_conversion`, `load_state_dict` and `to` call
        `swap_tensors`.
        """
        before, now = self._implementations, [each._cdata for each in self._parameters]
        if before == now:
            return []
        self._implementations = now
        swapped = [index for index, each in enumerate(before) if each != now[index]]
        for index in swapped:
            parameter = self._parameters[index]
            parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
        return swapped
