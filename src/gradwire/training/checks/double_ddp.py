"""Notices a DistributedDataParallel around a module whose optimizer is wrapped too."""

import gc
import warnings
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel


class DDPDetector:
    """Warns that each gradient would be averaged twice, whichever wrapper came first."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._ids = {*map(id, parameters)}
        self._found: list[weakref.ref[nn.Module]] = []
        # DDP leaves no mark on its module, but it does hold on to the parameters from C++.
        # Checking their use counts first avoids searching the heap in the usual case.
        if any(each._use_count() > 1 for each in parameters):  # type: ignore[attr-defined]
            for each in gc.get_objects():
                if issubclass(type(each), DistributedDataParallel):
                    self._on_submodule(each, "module", each._modules.get("module"))
        self.hook = register_module_module_registration_hook(self._on_submodule)

    def __bool__(self) -> bool:
        """Returns whether a DistributedDataParallel around these parameters is still alive."""
        return any(each() is not None for each in self._found)

    def _on_submodule(self, parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if not isinstance(parent, DistributedDataParallel) or child is None:
            return
        if not self._ids.isdisjoint(map(id, child.parameters())):
            self._found.append(weakref.ref(parent))
            warnings.warn(
                "this module is in DistributedDataParallel and also in a "
                "gradwire.DistributedOptimizer, so each gradient is sent twice; remove one of them",
                stacklevel=4,
            )
