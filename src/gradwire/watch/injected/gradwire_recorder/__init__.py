"""Records the steps and collectives of one rank of a watched job, and sends them to `watch`.

This package runs in the job's own Python, where Gradwire may not be installed. It may import only
the standard library and torch, unless a plan needs Gradwire, and must run on Python 3.10.
Until the job imports torch, it does nothing but wait for that.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _TorchImportHook:
    """Attaches the recorder as soon as `import torch` has finished."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Returns torch's usual spec, with a loader that attaches the recorder afterwards."""
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module"):
            return spec
        load = loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            load(module)
            # Libraries look torch up without importing it, so the hook has to stay until now.
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _attach()

        loader.exec_module = load_and_attach
        return spec


def _attach() -> None:
    from . import guard

    if text := os.getenv("GRADWIRE_WATCH_PLAN"):
        from . import plan

        plan.apply(text)
    try:
        from . import hooks

        hooks.attach()
    except Exception as error:
        guard.stop_recording(error)


def install() -> None:
    """Arranges for the recorder to attach to torch, now or when the job imports it."""
    if "torch" in sys.modules:  # a .pth file can import it before this runs
        _attach()
    else:
        sys.meta_path.insert(0, _TorchImportHook())
