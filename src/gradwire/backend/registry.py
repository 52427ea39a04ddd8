"""How torch gets a group of ours, or a plain Gloo one where the engine cannot run."""

import functools
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradwire.comm.backends import join_engine
from gradwire.comm.group import Group
from gradwire.comm.joining import beside_torch
from gradwire.errors import UnavailableError

NAME = "gradwire"


def _gloo(group: Group) -> Any:
    timeout = timedelta(seconds=group.timeout)
    return dist.ProcessGroupGloo(group.within("rest").store, group.rank, group.size, timeout)


def _world_fell_back() -> bool:
    ours = dist.is_initialized() and dist.get_backend() == NAME
    return ours and type(dist.group.WORLD) is dist.ProcessGroup


def _create(options: Any, _: object) -> Any:
    group = beside_torch(
        options.store,
        options.group_rank,
        options.group_size,
        options.timeout,
        options.global_ranks_in_group,
    )
    try:
        comm = join_engine(group.within("engine"))
    except UnavailableError as error:
        if group.rank == 0 and not _world_fell_back():
            warnings.warn(f"the gradwire backend falls back to Gloo: {error}", stacklevel=1)
        return _gloo(group)
    from gradwire.backend.group import GradwireGroup  # it needs the core

    return GradwireGroup(group, comm, _gloo(group))


def _allow_monitored_barrier() -> None:
    """Before 2.14, torch refuses it unless the backend is called "gloo"."""
    stock = distributed_c10d.monitored_barrier

    @functools.wraps(stock)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != NAME:
            stock(group, timeout, wait_all_ranks)
            return
        if timeout is None:
            timeout = dist.default_pg_timeout
        wait = timeout if isinstance(timeout, timedelta) else timedelta(seconds=timeout)
        group = group or dist.group.WORLD
        group.monitored_barrier(wait, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = distributed_c10d.monitored_barrier = monitored_barrier


def register() -> None:
    if NAME.upper() in dist.Backend._plugins:
        return
    # Parts of torch put tensors on the first accelerator that a backend lists.
    devices = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=devices)
    if torch.__version__ < "2.14":
        _allow_monitored_barrier()
