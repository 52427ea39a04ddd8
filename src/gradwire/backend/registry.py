"""Registers the backend with torch, and creates its process groups."""

import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradwire.backend import patches
from gradwire.comm.connect import join_engine
from gradwire.comm.forking import sockets_closed_in_children
from gradwire.comm.from_torch import group_from_torch
from gradwire.comm.group import Group
from gradwire.errors import UnavailableError

NAME = "gradwire"


class _DirectGloo(dist.ProcessGroupGloo):
    """Serves as the backend that torch finds inside a `GradwireGroup`, which is its `owner`."""

    owner: Callable[[], Any]

    def _set_default_timeout(self, timeout: timedelta) -> None:
        """Sets the whole group's timeout. Before 2.14, `_set_pg_timeout` calls only this."""
        self.owner().set_timeout(timeout)


def _connect_gloo(group: Group, name: str, kind: type[Any] = dist.ProcessGroupGloo) -> Any:
    """Connects a Gloo backend of class `kind`, whose keys in the store start with `name`."""
    timeout = timedelta(seconds=group.timeout)
    return kind(group.with_prefix(name).store, group.rank, group.size, timeout)


def _world_fell_back() -> bool:
    """Returns whether the default group asked for this backend but got plain Gloo."""
    ours = dist.is_initialized() and dist.get_backend() == NAME
    return ours and type(dist.group.WORLD) is dist.ProcessGroup


def _other_backends() -> dict[str, str]:
    """Returns the backends of other devices in the group that torch is making, by device.

    torch does not pass them to a backend's factory, so they are read from the frame that calls it.
    """
    config = sys._getframe(2).f_locals.get("backend_config")
    named = config.get_device_backend_map() if config else {}
    return {device: str(name) for device, name in named.items() if name != NAME}


def _create_process_group(options: Any, _: object) -> Any:
    """Returns a new `GradwireGroup`, or a plain Gloo backend if any rank cannot use the engine.

    Beside another device's backend, it returns a `DeviceBackend` where torch allows one.
    """
    rank, size, members = options.group_rank, options.group_size, options.global_ranks_in_group
    group = group_from_torch(options.store, rank, size, options.timeout, members)
    try:
        comm = join_engine(group.with_prefix("engine"))
    except UnavailableError as error:
        if group.rank == 0 and not _world_fell_back():
            warnings.warn(f"the gradwire backend falls back to Gloo: {error}", stacklevel=1)
        return _connect_gloo(group, "rest")
    from gradwire.backend.group import GradwireGroup  # this import fails without the C++ core

    with sockets_closed_in_children():
        routed, direct = _connect_gloo(group, "routed"), _connect_gloo(group, "direct", _DirectGloo)
    ours, others = GradwireGroup(group, comm, routed, direct), _other_backends()
    if others and torch.__version__ >= "2.14":
        from gradwire.backend.mixed import DeviceBackend

        return DeviceBackend(ours)
    if others:
        device, name = next(iter(others.items()))
        ours.cpu_only = (
            f'before torch 2.14, "cpu:{NAME},{device}:{name}" starts without {name}, and refuses '
            f"{device.upper()} tensors; upgrade torch, or give them to "
            f'dist.new_group(backend="{name}")'
        )
        if group.rank == 0:
            warnings.warn(ours.cpu_only, stacklevel=1)
    return ours


def register() -> None:
    """Makes "gradwire" a backend of torch.distributed. A second call does nothing."""
    if NAME.upper() in dist.Backend._plugins:
        return
    # Parts of torch put tensors on the first accelerator that a backend lists.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, _create_process_group, extended_api=True, devices=devices)
    patches.apply(NAME)
