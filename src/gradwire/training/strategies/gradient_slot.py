"""A gradient's place in a bucket, and how the gradient gets there and back."""

from typing import Any

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.training.tensors import laid_out_like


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
    """Usually `.grad` is a view of the slot, so that the mean needs no copying back.

    That must not show. `.grad` stays outside the bucket if the user may hold on to its tensor, if
    they still hold an earlier gradient that lies in the slot, or if the layouts differ.
    """

    def __init__(self, part: Tensor, parameter: Tensor) -> None:
        """`part` is the piece of the flat bucket that belongs to `parameter`."""
        self._part, self._parameter = part, parameter
        self._parameter_strides = parameter.stride()
        self._place = part.data_ptr(), laid_out_like(part, parameter).stride()
        self.address, self._shape = part.data_ptr(), parameter.shape
        # The tensor that a backward pass inside no_sync has added to since the last round.
        self.accumulated: Tensor | None = None
        self._make_view()
        self._outside: Tensor | None = None
        self._displaced: Tensor | None = None
        self._had_graph = False

    def _make_view(self) -> None:
        """A storage of its own counts the tensors that use this slot, and not the whole bucket."""
        part = self._part
        start = int(part.storage_offset()) * part.itemsize
        self._storage = part.untyped_storage()[start : start + part.nbytes]
        self._view = part.new_empty(0).set_(self._storage, 0, self._shape, self._place[1])
        self._own_uses = self._uses()

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata)

    def fill(self, gradient: Tensor | None, in_backward: bool) -> bool:
        """Puts this rank's gradient in the slot. Returns whether `copy_back` has to follow."""
        parameter, self._outside = self._parameter, None
        from_autograd, self.accumulated = in_backward or gradient is self.accumulated, None
        self._had_graph = gradient is not None and gradient.requires_grad
        if gradient is not None and (gradient.data_ptr(), gradient.stride()) == self._place:
            return False
        if self._view.data_ptr() != self._place[0]:  # share_memory_() has moved its storage
            self._make_view()
        if self._uses() > self._own_uses:
            self._displaced = self._view.clone()
            if gradient is not None and gradient.untyped_storage() is self._storage:
                gradient = gradient.clone()
        # A tensor that the user has only assigned is an input, and is left as it is.
        if gradient is not None and from_autograd and self._may_be_held(gradient):
            self._outside = gradient
        elif self._displaced is not None or parameter.stride() != self._parameter_strides:
            self._outside = torch.empty_like(parameter if self._fits() else self._view)
        if gradient is None:
            self._view.zero_()
        else:
            self._view.copy_(gradient)
            parameter.grad = self._mean()
        return self._outside is not None

    def _may_be_held(self, gradient: Tensor) -> bool:
        """A gradient that autograd has only just made is at version 0, and nobody else has it."""
        if gradient.is_inference() or self._had_graph:
            return False
        return gradient._version > 0 and gradient.stride() == self._parameter.stride()

    def _fits(self) -> bool:
        """Whether the parameter still has the shape and type that it was wrapped with."""
        return (self._parameter.shape, self._parameter.dtype) == (self._shape, self._view.dtype)

    def _mean(self) -> Tensor:
        return self._view.detach() if self._outside is None else self._outside

    def copy_back(self) -> None:
        """Moves the mean to a gradient outside the bucket, and restores what the user holds."""
        assert self._outside is not None
        self._outside.copy_(self._view)
        if self._displaced is not None:
            self._view.copy_(self._displaced)
            self._displaced = None

    def publish(self, made_anywhere: bool) -> None:
        """Sets `.grad` once the mean is there, if only other ranks had a gradient."""
        parameter = self._parameter
        if made_anywhere and parameter.grad is None and self._fits():
            parameter.grad = self._mean()
        if self._had_graph:
            with torch.enable_grad():
                attach: Any = _NoSecondOrder.apply
                parameter.grad = attach(parameter, [parameter.grad])
        self._outside = None
