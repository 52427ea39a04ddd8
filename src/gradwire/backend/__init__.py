"""Registers the torch.distributed backend "gradwire" when imported. It has no public names.

A collective enters at `group.py`, passes PyTorch's dispatcher (`dispatch.py`) and reaches
`router.py`. That sends it to the shared-memory engine if `steps.py` can translate it, and otherwise
to Gloo. `ordering.py` picks the thread that runs it, and `work.py` holds its result.
"""

from gradwire.backend.registry import register as _register

__all__: list[str] = []

_register()
