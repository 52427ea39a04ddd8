"""How torch gets a group of ours, or a plain Gloo one where the engine cannot run."""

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
    """The backend that torch finds in our group, which is its `owner`."""

    owner: Callable[[], Any]

    def _set_default_timeout(self, timeout: timedelta) -> None:
        """Sets the whole group's timeout. Before 2.14, `_set_pg_timeout` calls only this."""
        self.owner().set_timeout(timeout)


def _gloo(group: Group, name: str, kind: type[Any] = dist.ProcessGroupGloo) -> Any:
    timeout = timedelta(seconds=group.timeout)
    return kind(group.with_prefix(name).store, group.rank, group.size, timeout)


def _world_fell_back() -> bool:
    ours = dist.is_initialized() and dist.get_backend() == NAME
    return ours and type(dist.group.WORLD) is dist.ProcessGroup


def _create(options: Any, _: object) -> Any:
    group = group_from_torch(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.global_ranks_in_group,
    )
    try:
        comm = join_engine(group.with_prefix("engine"))
    except UnavailableError as error:
        if group.rank == 0 and not _world_fell_back():
            warnings.warn(f"the gradwire backend falls back to Gloo: {error}", stacklevel=1)
        return _gloo(group, "rest")
    from gradwire.backend.group import GradwireGroup  # it needs the core

    with sockets_closed_in_children():
        routed, direct = _gloo(group, "routed"), _gloo(group, "direct", _DirectGloo)
    return GradwireGroup(group, comm, routed, direct)


def register() -> None:
    if NAME.upper() in dist.Backend._plugins:
        return
    # Parts of torch put tensors on the first accelerator that a backend lists.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
    patches.apply(NAME)
