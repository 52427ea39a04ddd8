"""The table of backends. A new one is a file in this folder and an entry here."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from gradwire.comm.base import Comm
from gradwire.comm.gloo import Gloo
from gradwire.comm.group import Group
from gradwire.comm.nccl import Nccl
from gradwire.comm.ray import Ray
from gradwire.comm.roll import Roll
from gradwire.comm.spanning import Spanning
from gradwire.comm.tcp import Tcp
from gradwire.errors import UnavailableError
from gradwire.system.cgroup import read
from gradwire.system.imports import missing

if TYPE_CHECKING:
    from gradwire.comm.engine import Engine


@dataclass(frozen=True)
class Backend:
    # Ways to connect. A benchmark tries each and keeps the fastest; other callers use the first.
    variants: tuple[Callable[[Group], Comm], ...]
    devices: tuple[str, ...]
    # What this installation lacks for the backend, with the fix.
    lacks: Callable[[], str | None]
    # Sizes in which to try cutting a long message, so that adding one piece overlaps the next.
    # There are none for a backend that adds as the bytes arrive.
    pieces: tuple[int, ...] = ()


def core_missing() -> str | None:
    try:
        importlib.import_module("gradwire._core")
    except ImportError as error:
        left_by_build = read(Path(__file__).parents[1] / "_core_missing.txt")
        return left_by_build or f"the engine does not load ({error}); reinstall gradwire"
    return None


def core_problem(group: Group) -> str | None:
    """Why a rank has no core, if so. A collective call, with one answer for all."""
    for rank, reason in enumerate(Roll(group.within("core")).exchange(core_missing() or "", str)):
        if reason:
            return f"on rank {group.name_of(rank)}, {reason}"
    return None


def engine_problem(group: Group) -> str | None:
    """Why these ranks cannot use the engine, if so. A collective call, with one answer for all."""
    if problem := core_problem(group):
        return problem
    from gradwire.comm.engine import join_host

    try:
        join_host(group.within("trial"))[0].close()
    except UnavailableError as error:
        return str(error)
    return None


def join_engine(group: Group) -> "Engine | Spanning":
    from gradwire.comm.engine import join_host

    engine, hosts = join_host(group)
    return engine if len(hosts) == 1 else Spanning(group, engine, hosts)


def _mpi(group: Group) -> Comm:
    from gradwire.comm.mpi import Mpi  # importing it starts MPI

    return Mpi(group)


def _grpc(group: Group) -> Comm:
    from gradwire.comm.grpc import Grpc

    return Grpc(group)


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


_PIECES = (2**18, 2**20, 8 * 2**20)

BACKENDS = {
    "gradwire": Backend((join_engine,), ("cpu",), core_missing),
    "tcp": Backend((Tcp,), ("cpu",), lambda: None, _PIECES),
    "gloo": Backend(
        (Gloo, lambda group: Gloo(group, 2)), ("cpu", "cuda"), _gloo_missing, _PIECES[1:]
    ),
    "nccl": Backend((Nccl,), ("cuda",), _nccl_missing, (32 * 2**20,)),
    "mpi": Backend((_mpi,), ("cpu",), _mpi_missing, _PIECES),
    "grpc": Backend((_grpc,), ("cpu",), lambda: missing("grpc", "grpcio", "grpc")),
    "ray": Backend((Ray,), ("cpu",), lambda: missing("ray", "Ray", "ray"), (8 * 2**20, 32 * 2**20)),
}


def why_unavailable(name: str, device: str) -> str | None:
    backend = BACKENDS[name]
    if device not in backend.devices:
        return f"it runs only with --device {backend.devices[0]}"
    return backend.lacks()


def connect(name: str, group: Group, variant: int = 0) -> Comm:
    """A collective call. It never answers with another backend than the one named."""
    if reason := why_unavailable(name, group.device.type):
        raise UnavailableError(f"cannot use {name}: {reason}")
    return BACKENDS[name].variants[variant](group)
