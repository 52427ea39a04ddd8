"""Moves a parameter's gradient into its slot in a bucket, and the mean back out."""

from typing import Any

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.training.tensors import view_like


class _NoSecondOrder(torch.autograd.Function):
    """Raises if a loss is built from an averaged gradient, whose graph was lost on the way."""

    @staticmethod
    def forward(_: Any, parameter: Tensor, gradient: list[Tensor]) -> Tensor:
        return gradient[0].data

    @staticmethod
    def backward(*_: Any) -> Any:
        raise UsageError(
            "a .grad that was averaged over the ranks cannot be differentiated; in place of "
            "backward(create_graph=True), use torch.autograd.grad(..., create_graph=True)"
        )


class GradientSlot:
    """Holds one parameter's part of a bucket.

    Usually `.grad` is a view of the slot, so that the mean needs no copying back. The user must not
    notice that. So `.grad` stays outside the bucket if they may hold on to its tensor, if they
    still hold an earlier gradient that lies in the slot, or if the layouts differ.
    """

    def __init__(self, part: Tensor, parameter: Tensor) -> None:
        """Takes `part`, the piece of the flat bucket that belongs to `parameter`."""
        self._part, self._parameter = part, parameter
        self._parameter_strides = parameter.stride()
        self._shape, self._strides = parameter.shape, view_like(part, parameter).stride()
        self.address = part.data_ptr()
        self._location = self.address, self._strides
        # The tensor that a backward pass inside no_sync has added to since the last round.
        self.accumulated: Tensor | None = None
        self._make_view()
        self._external: Tensor | None = None
        self._saved: Tensor | None = None
        self._had_graph = False

    def _make_view(self) -> None:
        """Gives the slot its own storage object, whose use count then covers this slot alone."""
        part = self._part
        start = int(part.storage_offset()) * part.itemsize
        self._storage = part.untyped_storage()[start : start + part.nbytes]
        self._view = part.new_empty(0).set_(self._storage, 0, self._shape, self._strides)
        self._own_uses = self._uses()

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def fill(self, gradient: Tensor | None, in_backward: bool) -> bool:
        """Puts this rank's gradient in the slot. Returns whether `copy_back` has to follow."""
        parameter, self._external = self._parameter, None
        from_autograd, self.accumulated = in_backward or gradient is self.accumulated, None
        self._had_graph = gradient is not None and gradient.requires_grad
        if gradient is not None and (gradient.data_ptr(), gradient.stride()) == self._location:
            return False
        if self._view.data_ptr() != self.address:  # share_memory_() has moved its storage
            self._make_view()
        if self._uses() > self._own_uses:
            self._saved = self._view.clone()
            if gradient is not None and gradient.untyped_storage() is self._storage:
                gradient = gradient.clone()
        # A tensor that the user has only assigned is an input, and is left as it is.
        if gradient is not None and from_autograd and self._may_be_held(gradient):
            self._external = gradient
        elif self._saved is not None or parameter.stride() != self._parameter_strides:
            self._external = torch.empty_like(parameter if self._same_as_wrapped() else self._view)
        if gradient is None:
            self._view.zero_()
        else:
            self._view.copy_(gradient)
            parameter.grad = self._mean()
        return self._external is not None

    def _may_be_held(self, gradient: Tensor) -> bool:
        """Returns whether the user may hold a reference to `gradient`.

        One that autograd has only just made is at version 0, and nobody else has it.
        """
        if gradient.is_inference() or self._had_graph:
            return False
        return gradient._version > 0 and gradient.stride() == self._parameter.stride()

    def _same_as_wrapped(self) -> bool:
        """Returns whether the parameter still has the shape and type that it was wrapped with."""
        return (self._parameter.shape, self._parameter.dtype) == (self._shape, self._view.dtype)

    def _mean(self) -> Tensor:
        """Returns the tensor that will hold the mean, and serve as `.grad`."""
        return self._view.detach() if self._external is None else self._external

    def copy_back(self) -> None:
        """Moves the mean to a gradient outside the bucket, and restores what the user holds."""
        assert self._external is not None
        self._external.copy_(self._view)
        if self._saved is not None:
            self._view.copy_(self._saved)
            self._saved = None

    def publish(self, any_rank_has_grad: bool) -> None:
        """Sets `.grad` once the mean is there, if only other ranks had a gradient."""
        parameter = self._parameter
        if any_rank_has_grad and parameter.grad is None and self._same_as_wrapped():
            parameter.grad = self._mean()
        if self._had_graph:
            with torch.enable_grad():
                attach: Any = _NoSecondOrder.apply
                parameter.grad = attach(parameter, [parameter.grad])
        self._external = None
