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
from gradwire.system.network import LOOPBACK, addresses

# A rank that is alone waits for nobody.
_TIMEOUT_ALONE = timedelta(seconds=60)


def _backend_for(group: Group) -> str:
    """Return Gloo, with NCCL for CUDA tensors unless ranks share a GPU, which NCCL refuses."""
    if group.device.type != "cuda" or not dist.is_nccl_available():
        return "gloo"
    own = str(torch.cuda.get_device_properties(group.device).uuid)
    gpus = StoreAllGather(group.with_prefix("gpus")).exchange(own, str)
    return "cpu:gloo,cuda:nccl" if len(set(gpus)) == group.size else "gloo"


def _init(backend: str, **arguments: Any) -> None:
    hook = sys.excepthook  # torch would put "[rank0]: " before every line of our tracebacks
    dist.init_process_group(backend, **arguments)
    sys.excepthook = hook


def init_default_group(group: Group) -> None:
    """Make the ranks of `group` torch's default group, unless it has one. All must call it."""
    if dist.is_initialized():
        return
    # Left to itself, Gloo listens on the address of the host's name, even in a local run.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", addresses().get(group.address, "lo"))
    own, timeout = group.with_prefix("torch"), timedelta(seconds=group.timeout)
    _init(
        _backend_for(own), store=own.store, rank=group.rank, world_size=group.size, timeout=timeout
    )


def torchrun_variables(group: Group, hosts: list[list[int]], members: list[int]) -> dict[str, str]:
    """Return what torchrun would tell this rank in a job of `members`, which are of `group`."""
    neighbours = [rank for rank in hosts[host_of(hosts, group.rank)] if rank in members]
    # Scripts choose their GPU by LOCAL_RANK, and Slurm or Ray may show each rank only its own.
    local = group.device.index if group.device.type == "cuda" else neighbours.index(group.rank)
    return _variables(members.index(group.rank), len(members), local, len(neighbours))


def _variables(rank: int, size: int, local_rank: int, local_size: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank),
        "LOCAL_WORLD_SIZE": str(local_size),
    }


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _keep_the_group(*_: object, **__: object) -> None:
    """Stand in for `init_process_group`, which scripts call and torch allows only once."""


@contextmanager
def as_default_group(process_group: Any, variables: dict[str, str]) -> Iterator[None]:
    """Run the user's code with `process_group` as the default, and with torchrun's `variables`."""
    world, init = dist.group.WORLD, dist.init_process_group
    dist.group.WORLD, dist.init_process_group = process_group, _keep_the_group
    try:
        with _environment(variables):
            yield
    finally:
        dist.group.WORLD, dist.init_process_group = world, init


def world_of(members: list[int], timeout: float) -> Any:
    """Return a group of `members` that can stand as the default one. All ranks must call it.

    One set of processes times jobs of several sizes, and each job must see only its own ranks.
    """
    # torch names a group by how many this rank has made, and ranks that sat out a job made fewer.
    world = distributed_c10d._world
    made = torch.tensor(world.group_count)
    dist.all_reduce(made, dist.ReduceOp.MAX)
    world.group_count = int(made)
    if len(members) == dist.get_world_size():
        return dist.group.WORLD
    part = dist.new_group(members, timedelta(seconds=timeout))
    if dist.get_rank() in members:  # a default group numbers its ranks from 0
        world.pg_group_ranks[part] = {rank: rank for rank in range(len(members))}
    return part


@contextmanager
def lone_rank(world_size: int = 1) -> Iterator[None]:
    """Run the user's code as rank 0 with no other process, to build a model for its shapes.

    A job of one rank is a real one. In a larger job the collectives exchange nothing.
    """
    if dist.is_initialized():
        yield
        return
    if world_size > 1:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    backend = "fake" if world_size > 1 else "gloo"
    with _environment({"GLOO_SOCKET_IFNAME": addresses().get(LOOPBACK, "lo")}):
        _init(
            backend, store=dist.HashStore(), rank=0, world_size=world_size, timeout=_TIMEOUT_ALONE
        )
        try:
            with as_default_group(dist.group.WORLD, _variables(0, world_size, 0, world_size)):
                yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
