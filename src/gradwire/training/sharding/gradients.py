"""Keeps `.grad` meaningful under `ps`, where each rank holds only pieces of the mean gradient."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from gradwire.training.sharding.placeholder import Placeholder
from gradwire.training.strategies.base import weak_hook


class ShardedGradients:
    """Tracks each gradient as the mean of earlier rounds plus what this rank has added since.

    While that mean is part of the gradient, `.grad` is a placeholder. Clearing or replacing it
    drops the mean, as it would drop an ordinary gradient.
    """

    def __init__(self, parameters: list[Tensor], means: list[list[Tensor]]) -> None:
        """Takes, in `means`, the pieces of each parameter's mean gradient that this rank holds."""
        self._parameters, self._means = parameters, means
        self._placeholders: dict[int, Placeholder] = {}
        # How many rounds each mean adds up. It is 0 for one that was zeroed.
        self.rounds = [0] * len(parameters)
        # Whether the earlier mean is part of the gradient that is being made.
        self._carried = [False] * len(parameters)
        # What backward passes inside no_sync have added to a mean.
        self._unsent: dict[int, Tensor] = {}
        # The user's own tensors that gradients were sent from, with their versions at that time.
        self._sources: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        # The nodes are kept, since autograd would otherwise drop them and their hooks.
        self._nodes: dict[int, tuple[Any, Any]] = {}
        self._watched_at = [0] * len(parameters)
        for index in range(len(parameters)):
            self.watch(index)

    def watch(self, index: int) -> None:
        """Hooks the node that adds to `.grad`. A change of type or device makes a new node."""
        parameter = self._parameters[index]
        if not parameter.requires_grad:
            return
        self._watched_at[index] = parameter.data_ptr()
        with torch.inference_mode(False):
            node = torch.autograd.graph.get_gradient_edge(parameter).node
        if index not in self._nodes or self._nodes[index][0] is not node:
            self._nodes[index] = node, node.register_prehook(weak_hook(self._before_add, index))

    def _before_add(self, index: int, _: object = None) -> None:
        """Takes the placeholder away before autograd adds to `.grad`."""
        if self.holds_mean(index):
            self._carried[index] = True
            self._parameters[index].grad = self._unsent.pop(index, None)
        else:
            self._unsent.pop(index, None)
            if self._parameters[index].grad is None:
                self._carried[index] = False

    def holds_mean(self, index: int) -> bool:
        """Returns whether `.grad` is the placeholder that stands for the mean."""
        gradient = self._parameters[index].grad
        return gradient is not None and gradient is self._placeholders.get(index)

    def carries(self, index: int) -> bool:
        """Returns whether this round's mean has to be added to an earlier one."""
        return self._carried[index] and self.rounds[index] > 0

    def local(self, index: int) -> Tensor | None:
        """Returns the gradient that this rank has accumulated since the last round."""
        if self.holds_mean(index) and index not in self._unsent:
            self._carried[index] = True
            return None
        self._before_add(index)
        return self._parameters[index].grad

    def hide_local(self, index: int) -> None:
        """Puts the placeholder back in `.grad` if this rank's gradient adds to an earlier mean."""
        gradient = self._parameters[index].grad
        if self.carries(index) and gradient is not None:
            self._unsent[index] = gradient
            self._show_placeholder(index)
            self._carried[index] = False

    def release(self, index: int, gradient: Tensor) -> None:
        """Drops a gradient that has been sent, so that the next layer's can reuse its memory."""
        if not gradient.is_inference() and gradient._version:  # autograd's own are at version 0
            source = gradient if gradient._base is None else gradient._base
            self._sources[index] = weakref.ref(source), -1
        elif not self._carried[index]:
            self._sources.pop(index, None)
        self._show_placeholder(index)

    def end_round(self, has_grad: list[bool]) -> None:
        """Sets each `.grad` to a placeholder or None, given whether any rank had that gradient."""
        for index, parameter in enumerate(self._parameters):
            carried = self._carried[index]
            self.rounds[index] = self.rounds[index] * carried + has_grad[index]
            if has_grad[index] or carried:
                self._show_placeholder(index)
            else:
                parameter.grad = None
        self._carried = [False] * len(self._parameters)  # the placeholders now record this
        self._sources = {
            index: (reference, source._version if version < 0 else version)
            for index, (reference, version) in self._sources.items()
            if (source := reference()) is not None
        }

    def edited_source(self) -> int | None:
        """Returns a parameter whose gradient the user has edited in a tensor that was sent."""
        for index, (reference, version) in self._sources.items():
            source = reference()
            if source is not None and source._version != version and self.holds_mean(index):
                return index
        return None

    def _show_placeholder(self, index: int) -> None:
        if self.holds_mean(index):
            return
        parameter, placeholders = self._parameters[index], self._placeholders
        # One that the user has kept stands for an older gradient, and must not pass for this one.
        # The dictionary and the call's argument are two references.
        if (
            index not in placeholders
            or (sys.getrefcount(placeholders[index]) > 2 and not self._carried[index])
            or (placeholders[index].dtype, placeholders[index].device)
            != (parameter.dtype, parameter.device)
        ):
            placeholders[index] = Placeholder.like(parameter, weak_hook(self._on_change, index))
        if parameter.data_ptr() != self._watched_at[index]:
            self.watch(index)
        parameter.grad = placeholders[index]

    def _on_change(self, index: int, change: str) -> None:
        """Handles a placeholder that the user has zeroed or converted."""
        if change == "converted":
            self.watch(index)
        elif self.holds_mean(index):
            self.rounds[index] = 0
            self._unsent.pop(index, None)
            self._sources.pop(index, None)
            for mean in self._means[index]:
                mean.zero_()

    def clear(self) -> None:
        """Sets every `.grad` to None."""
        for parameter in self._parameters:
            parameter.grad = None
        self._carried = [False] * len(self._parameters)
        self._unsent, self._sources = {}, {}

    def remove(self) -> None:
        """Removes the hooks and the placeholders from the parameters."""
        for _, hook in self._nodes.values():
            hook.remove()
        for index, parameter in enumerate(self._parameters):
            if self.holds_mean(index):
                parameter.grad = None
