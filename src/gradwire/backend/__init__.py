"""Importing this registers the torch.distributed backend "gradwire". It has no public names."""

from gradwire.backend.registry import register as _register

__all__: list[str] = []

_register()
