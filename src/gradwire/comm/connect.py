"""Connects to a backend by its name, or says why that cannot be done."""

import importlib.util
import pkgutil
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradwire.comm.backends.gloo import Gloo
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.base import Comm
from gradwire.comm.forking import sockets_closed_in_children
from gradwire.comm.group import Group
from gradwire.comm.mesh_setup import connect_hosts
from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError
from gradwire.system.files import read_or_empty
from gradwire.system.imports import missing

if TYPE_CHECKING:  # the engine needs the C++ core, which may be missing
    from gradwire.comm.backends.engine import Engine
    from gradwire.comm.backends.tcp_mesh import TcpMesh


def core_missing() -> str | None:
    """Returns why the C++ core cannot be loaded, or None if it can."""
    try:
        importlib.import_module("gradwire._core")
    except ImportError as error:
        left_by_build = read_or_empty(Path(__file__).parents[1] / "_core_missing.txt")
        return left_by_build or f"the engine does not load ({error}); reinstall gradwire"
    return None


def _join_host(group: Group) -> "tuple[Engine, list[list[int]]]":
    """Calls the engine's `join_host`, after checking that every rank can load the core."""
    reasons = StoreAllGather(group.with_prefix("core")).exchange(core_missing() or "", str)
    for rank, reason in enumerate(reasons):
        if reason:
            raise UnavailableError(f"on rank {group.name_of(rank)}, {reason}")
    from gradwire.comm.backends.engine import join_host  # this import fails without the core

    return join_host(group)


def _join_hosts(group: Group, hosts: list[list[int]], engine: "Engine") -> "TcpMesh | Gloo":
    """Connects the ranks of different hosts, or if any two cannot connect, has all use Gloo."""
    from gradwire.comm.backends.tcp_mesh import TcpMesh  # this import fails without the core

    try:
        with sockets_closed_in_children():
            return TcpMesh(group, connect_hosts(group.with_prefix("mesh"), hosts), hosts, engine)
    except UnavailableError as error:
        if group.rank == 0:
            message = f"between hosts, the gradwire backend falls back to Gloo: {error}"
            warnings.warn(message, stacklevel=1)
    return Gloo(group.with_prefix("gloo"))


def join_engine(group: Group) -> "Engine | HierarchicalComm":
    """Connects the `gradwire` backend, on one host or several. All ranks must call it.

    If one rank cannot use the engine, all raise UnavailableError.
    """
    engine, hosts = _join_host(group)
    if len(hosts) == 1:
        return engine
    return HierarchicalComm(group, engine, hosts, _join_hosts(group, hosts, engine))


def engine_problem(group: Group) -> str | None:
    """Returns why these ranks cannot use the engine, or None. All call it, and get one answer."""
    try:
        _join_host(group)[0].close()
    except UnavailableError as error:
        return str(error)
    return None


def why_unavailable(name: str, device: str) -> str | None:
    """Returns why the backend `name` cannot run on `device` in this process, or None if it can."""
    backend = BACKENDS[name]
    if device not in backend.devices:
        return f"it runs only with --device {backend.devices[0]}"
    if name == "gradwire":
        return core_missing()
    if name == "gloo" and not dist.is_gloo_available():
        return "this torch has no Gloo; install one that has"
    if name == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
        return "it needs an NVIDIA GPU and a CUDA build of torch"
    if name == "mpi" and not importlib.util.find_spec("mpi4py"):
        return "mpi4py is missing; install gradwire's extra 'mpi' for your own MPI, or 'mpich'"
    return missing(*backend.needs) if backend.needs else None


def connect(name: str, group: Group, variant: int = 0) -> Comm:
    """Connects to the backend `name`, and never falls back to another. All ranks must call it."""
    if reason := why_unavailable(name, group.device.type):
        raise UnavailableError(f"cannot use {name}: {reason}")
    comm: Comm = pkgutil.resolve_name(BACKENDS[name].variants[variant])(group)
    return comm
