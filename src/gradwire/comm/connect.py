"""Connecting to a backend by its name, or saying why that cannot be done."""

import importlib.util
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.base import Comm
from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError
from gradwire.system.cgroup import read
from gradwire.system.imports import missing

if TYPE_CHECKING:
    from gradwire.comm.backends.engine import Engine


def core_missing() -> str | None:
    try:
        importlib.import_module("gradwire._core")
    except ImportError as error:
        left_by_build = read(Path(__file__).parents[1] / "_core_missing.txt")
        return left_by_build or f"the engine does not load ({error}); reinstall gradwire"
    return None


def _join_host(group: Group) -> "tuple[Engine, list[list[int]]]":
    for rank, reason in enumerate(
        StoreAllGather(group.with_prefix("core")).exchange(core_missing() or "", str)
    ):
        if reason:
            raise UnavailableError(f"on rank {group.name_of(rank)}, {reason}")
    from gradwire.comm.backends.engine import join_host

    return join_host(group)


def join_engine(group: Group) -> "Engine | HierarchicalComm":
    """A collective call. If one rank cannot use the engine, all raise UnavailableError."""
    engine, hosts = _join_host(group)
    return engine if len(hosts) == 1 else HierarchicalComm(group, engine, hosts)


def engine_problem(group: Group) -> str | None:
    """Why these ranks cannot use the engine, if so. A collective call, with one answer for all."""
    try:
        _join_host(group)[0].close()
    except UnavailableError as error:
        return str(error)
    return None


def _gloo_missing() -> str | None:
    return None if dist.is_gloo_available() else "this torch has no Gloo; install one that has"


def _nccl_missing() -> str | None:
    if dist.is_nccl_available() and torch.cuda.is_available():
        return None
    return "it needs an NVIDIA GPU and a CUDA build of torch"


def _mpi_missing() -> str | None:
    if importlib.util.find_spec("mpi4py"):
        return None
    return "mpi4py is missing; install gradwire's extra 'mpi' for your own MPI, or 'mpich'"


# Where a missing module is not the whole story.
_LACKS = {
    "gradwire": core_missing,
    "gloo": _gloo_missing,
    "nccl": _nccl_missing,
    "mpi": _mpi_missing,
}


def why_unavailable(name: str, device: str) -> str | None:
    backend = BACKENDS[name]
    if device not in backend.devices:
        return f"it runs only with --device {backend.devices[0]}"
    if name in _LACKS:
        return _LACKS[name]()
    return missing(*backend.needs) if backend.needs else None


def connect(name: str, group: Group, variant: int = 0) -> Comm:
    """A collective call. It never answers with another backend than the one named."""
    if reason := why_unavailable(name, group.device.type):
        raise UnavailableError(f"cannot use {name}: {reason}")
    comm: Comm = pkgutil.resolve_name(f"gradwire.comm.{BACKENDS[name].variants[variant]}")(group)
    return comm
