"""Notices when the user loads weights into a module that `diloco` trains.

New weights must become the shared weights, or the outer optimizer would take the jump for a
gradient. But the weights in the checkpoint that is being resumed must give way to each worker's
own, which came with the optimizer's state, whichever of the two the user loads first.
"""

import weakref
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from gradwire.training.checks.checksums import sample_checksum

_listeners: weakref.WeakSet["WeightLoading"] = weakref.WeakSet()


# The hooks are plain functions, so that the module can still be copied and pickled.
def _before_load(layer: nn.Module, *_: object) -> None:
    for listener in _listeners:
        listener.before_load(layer)


def _after_load(layer: nn.Module, _: object) -> None:
    for listener in _listeners:
        listener.after_load(layer)


class WeightLoading:
    """Hooks `load_state_dict` on a module and on each of its layers."""

    def __init__(self, module: nn.Module, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._layers = parameters, {*module.modules()}
        self._hooks = []
        for layer in self._layers:
            self._hooks.append(layer.register_load_state_dict_pre_hook(_before_load))
            self._hooks.append(layer.register_load_state_dict_post_hook(_after_load))
        _listeners.add(self)
        self.record({})

    def record(self, saved: dict[Tensor, list[Tensor]]) -> None:
        """Forgets any earlier load.

        After resuming, `saved` has each tensor's values in the checkpoint, this worker's first.
        """
        self._saved = saved
        self.forget_loads()

    def forget_loads(self) -> None:
        # The checksum of the weights before the first load since then, if there has been one.
        self._checksum: int | None = None

    def before_load(self, layer: nn.Module) -> None:
        if layer in self._layers and self._checksum is None:
            self._checksum = sample_checksum(self._parameters)

    def after_load(self, layer: nn.Module) -> None:
        for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False)):
            saved = self._saved.get(tensor, [])
            if any(torch.equal(tensor, each.to(tensor)) for each in saved):
                tensor.data.copy_(saved[0])

    @property
    def has_new_weights(self) -> bool:
        """Returns whether other weights were loaded since `record`, and not swapped back."""
        return self._checksum is not None and sample_checksum(self._parameters) != self._checksum

    def remove(self) -> None:
        _listeners.discard(self)
        for hook in self._hooks:
            hook.remove()
