"""Gives the user's code torch.distributed's default process group, as it has under torchrun."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from gradwire.comm.group import Group, host_of
from gradwire.comm.store import StoreAllGather
from gradwire.system.environ import temporary_environ
from gradwire.system.network import LOOPBACK, addresses

# A single process waits for no other rank, so this need not follow the user's timeout.
_SINGLE_PROCESS_TIMEOUT = timedelta(seconds=60)


def _backend_for(group: Group) -> str:
    """Returns Gloo, with NCCL for CUDA tensors unless ranks share a GPU, which NCCL refuses."""
    if group.device.type != "cuda" or not dist.is_nccl_available():
        return "gloo"
    gpu = str(torch.cuda.get_device_properties(group.device).uuid)
    gpus = StoreAllGather(group.with_prefix("gpus")).exchange(gpu, str)
    return "cpu:gloo,cuda:nccl" if len(set(gpus)) == group.size else "gloo"


def _init_process_group(backend: str, store: Any, rank: int, size: int, timeout: timedelta) -> None:
    """Calls torch's `init_process_group`, and undoes its change to `sys.excepthook`."""
    hook = sys.excepthook  # torch would put "[rank0]: " before every line of our tracebacks
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    sys.excepthook = hook


def init_default_group(group: Group) -> None:
    """Makes the ranks of `group` torch's default group, unless it has one. All must call it."""
    if dist.is_initialized():
        return
    # Left to itself, Gloo listens on the address of the host's name, even in a local run.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", addresses().get(group.address, "lo"))
    scoped, timeout = group.with_prefix("torch"), timedelta(seconds=group.timeout)
    _init_process_group(_backend_for(scoped), scoped.store, group.rank, group.size, timeout)


def torchrun_variables(group: Group, hosts: list[list[int]], members: list[int]) -> dict[str, str]:
    """Returns the variables that torchrun would set for this rank in a job of `members`.

    `members` are ranks of `group`.
    """
    local_members = [rank for rank in hosts[host_of(hosts, group.rank)] if rank in members]
    # Scripts choose their GPU by LOCAL_RANK, and Slurm or Ray may show each rank only its own.
    local = group.device.index if group.device.type == "cuda" else local_members.index(group.rank)
    return _variables(members.index(group.rank), len(members), local, len(local_members))


def _variables(rank: int, size: int, local_rank: int, local_size: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
    }


def _skip_init(*_: object, **__: object) -> None:
    """Stands in for `init_process_group`, which scripts call and torch allows only once."""


@contextmanager
def as_default_group(process_group: Any, variables: dict[str, str]) -> Iterator[None]:
    """Runs the block with `process_group` as the default, and with torchrun's `variables`."""
    world, init = dist.group.WORLD, dist.init_process_group
    dist.group.WORLD, dist.init_process_group = process_group, _skip_init
    try:
        with temporary_environ(variables):
            yield
    finally:
        dist.group.WORLD, dist.init_process_group = world, init


def world_of(members: list[int], timeout: float) -> Any:
    """Returns a group of `members` that can stand as the default one. All ranks must call it.

    One set of processes times jobs of several sizes, and each job must see only its own ranks.
    """
    # torch names a group by how many this rank has made, and ranks that sat out a job made fewer.
    world = distributed_c10d._world
    group_count = torch.tensor(world.group_count)
    dist.all_reduce(group_count, dist.ReduceOp.MAX)
    world.group_count = int(group_count)
    if len(members) == dist.get_world_size():
        return dist.group.WORLD
    subgroup = dist.new_group(members, timedelta(seconds=timeout))
    if dist.get_rank() in members:  # a default group numbers its ranks from 0
        world.pg_group_ranks[subgroup] = {rank: rank for rank in range(len(members))}
    return subgroup


@contextmanager
def single_process_group(world_size: int = 1) -> Iterator[None]:
    """Runs the block as rank 0 with no other process, to build a model for its shapes.

    A job of one rank is a real one. In a larger job the collectives exchange nothing.
    """
    if dist.is_initialized():
        yield
        return
    if world_size > 1:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    backend = "fake" if world_size > 1 else "gloo"
    with temporary_environ({"GLOO_SOCKET_IFNAME": addresses().get(LOOPBACK, "lo")}):
        _init_process_group(backend, dist.HashStore(), 0, world_size, _SINGLE_PROCESS_TIMEOUT)
        try:
            with as_default_group(dist.group.WORLD, _variables(0, world_size, 0, world_size)):
                yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
