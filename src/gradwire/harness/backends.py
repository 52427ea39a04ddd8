"""Selects the backends of a run and the pool of ranks for each, and says why any is skipped."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gradwire.comm.connect import why_unavailable
from gradwire.errors import UnavailableError, UsageError
from gradwire.harness.cases import PoolFactory
from gradwire.harness.timing import get_comm
from gradwire.launch.config import LaunchConfig
from gradwire.launch.external.detect import detect
from gradwire.launch.external.mpi import start_world
from gradwire.launch.local.mpiexec import find_mpiexec
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.rank import Rank
from gradwire.launch.ray.emulated import emulated_ray_pool
from gradwire.launch.ray.pool import ray_pool
from gradwire.launch.ray.session import room_for_objects
from gradwire.launch.topology import Topology
from gradwire.options.flags import BenchFlags
from gradwire.system.cores import share_out
from gradwire.units import format_size


@dataclass(frozen=True)
class BackendChoice:
    """Holds a backend that takes part in a run, and the pool that it runs on."""

    backend: str
    factory: PoolFactory
    # The library's name and version, which tells apart two choices with the same backend.
    library: str = ""


# Returns a backend's choice, given the main pool and whether the user named that backend.
Chooser = Callable[[LaunchConfig, PoolFactory, bool], BackendChoice]


@dataclass(frozen=True)
class BackendSelection:
    """Holds the backends that take part in a run, and those that cannot."""

    # The main pool, which runs every backend that needs no launcher of its own.
    main_pool: PoolFactory
    choices: list[BackendChoice]
    # The reason, by backend.
    skipped: dict[str, str]
    # Whether the user chose the backends.
    named: bool

    def without(self, backend: str, reason: str) -> "BackendSelection":
        """Returns the selection with `backend` skipped. Raises if the user named the backends.

        This is for a backend whose problem shows only later, such as once the ranks have started.
        """
        rest = [choice for choice in self.choices if choice.backend != backend]
        if rest == self.choices:
            return self
        if self.named:
            raise UnavailableError(f"cannot run {backend}: {reason}")
        return BackendSelection(
            self.main_pool, rest, {**self.skipped, backend: reason}, named=False
        )

    def with_main_pool(self, main_pool: PoolFactory) -> "BackendSelection":
        """Returns the selection with `main_pool` in the place of its main pool."""
        moved = [
            dataclasses.replace(each, factory=main_pool) if each.factory is self.main_pool else each
            for each in self.choices
        ]
        return dataclasses.replace(self, main_pool=main_pool, choices=moved)

    def usable_on(self, topology: Topology) -> "BackendSelection":
        """Returns the selection without the gradwire backend, if these ranks cannot run it."""
        problem = topology.ranks[0].engine_problem
        return self.without("gradwire", problem) if problem else self

    def fitting_ray_store(self, launch: LaunchConfig, nbytes: int) -> "BackendSelection":
        """Returns the selection without Ray, if its object store cannot hold `nbytes` at once."""
        room = room_for_objects() // (len(launch.emulated) or 1)
        if launch.ray_address or nbytes <= room:
            return self
        return self.without(
            "ray",
            f"its object store needs {format_size(nbytes)} and has room for {format_size(room)}; "
            "use a smaller size, or a larger /dev/shm (in Docker, --shm-size)",
        )


def start_mpi(rank: Rank) -> None:
    """Starts MPI on this rank, or raises an UnavailableError that says what to install."""
    try:
        get_comm(rank, "mpi")
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise UnavailableError(f"{reason}; install an MPI, or gradwire's extra 'mpich'") from None


def _local_mpi(launch: LaunchConfig, programs: list[str], named: bool) -> list[BackendChoice]:
    """Returns a choice for each mpiexec in `programs`, each of which starts ranks of its own."""
    found = [find_mpiexec(program) for program in programs or ["mpiexec"]]
    if len({mpi.library for mpi in found}) < len(found):
        raise UsageError("--mpiexec names the same MPI twice; compare those in two runs")
    if launch.emulated and any(mpi.is_open_mpi for mpi in found):
        raise UnavailableError("Open MPI cannot be forced onto an emulated link; use MPICH")
    choices = []
    for mpi in found:
        start = partial(LocalPool, launch, mpi, open_network=named)
        factory = PoolFactory(start, check=lambda pool: pool.call(start_mpi), optional=not named)
        choices.append(BackendChoice("mpi", factory, mpi.library))
    return choices


def _external_mpi(launch: LaunchConfig, main_pool: PoolFactory) -> BackendChoice:
    """Starts MPI on the ranks of an external launcher, such as mpirun, and returns its choice."""
    world = detect(os.environ)
    if world is None or world.launcher == "torchrun":
        raise UnavailableError(f"ranks started by {launch.launcher} cannot run it; use mpirun")
    if not launch.with_mpi:
        raise UnavailableError("MPI was not started; name it with --backend, under srun with --mpi")
    start_world(world, launch.timeout)
    from gradwire.comm.backends.mpi import library

    return BackendChoice("mpi", main_pool, library())


def _ray_choice(launch: LaunchConfig, main_pool: PoolFactory, named: bool) -> BackendChoice:
    """Returns Ray's choice, which has its own pool of actors unless Ray started the ranks."""
    if launch.launcher == "ray":
        return BackendChoice("ray", main_pool)
    if launch.launcher != "local":
        raise UnavailableError(
            f"ranks started by {launch.launcher} are not Ray actors; use --ray-address instead"
        )
    # An actor would have one thread, and so compute more slowly than the other backends' ranks.
    launch = replace(launch, threads=launch.threads or share_out(launch.ranks)[0].threads)
    start = partial(emulated_ray_pool, launch) if launch.emulated else partial(ray_pool, launch)
    return BackendChoice("ray", PoolFactory(start, optional=not named))


def _choices(
    backend: str, launch: LaunchConfig, main_pool: PoolFactory, mpiexecs: list[str], named: bool
) -> list[BackendChoice]:
    """Returns the ways to run `backend`, or raises an UnavailableError with the reason."""
    # The machine that drives a Ray cluster need not have GPUs itself.
    remote_gpus = (backend, launch.launcher, launch.device) == ("nccl", "ray", "cuda")
    if not remote_gpus and (reason := why_unavailable(backend, launch.device)):
        raise UnavailableError(reason)
    if backend == "mpi" and launch.launcher == "local":
        return _local_mpi(launch, mpiexecs, named)
    if backend == "mpi":
        return [_external_mpi(launch, main_pool)]
    return [
        _ray_choice(launch, main_pool, named)
        if backend == "ray"
        else BackendChoice(backend, main_pool)
    ]


def select_backends(
    launch: LaunchConfig,
    main_pool: PoolFactory,
    flags: BenchFlags,
    offered: Sequence[str],
    own: Mapping[str, Chooser] | None,
) -> BackendSelection:
    """Returns the selection for the backends that the user named, each of which must be usable.

    If the user named none, it takes every backend in `offered` that can run, and skips the others.
    `own` has the backends that only the calling benchmark knows.
    """
    backends, mpiexecs = flags.backend or (), [*(flags.mpiexec or ())]
    if mpiexecs and backends and "mpi" not in backends:
        raise UsageError("--mpiexec has no effect without mpi; add mpi to --backend")
    if mpiexecs and launch.launcher != "local":
        raise UsageError(f"--mpiexec has no effect under {launch.launcher}; leave it out")
    for backend in backends:
        if backend not in offered:
            raise UsageError(f"this command has no backend {backend!r}; use {', '.join(offered)}")
    selection = BackendSelection(main_pool, [], {}, named=bool(backends))
    for backend in backends or offered:
        named = selection.named or (backend == "mpi" and bool(mpiexecs))
        try:
            if own and backend in own:
                selection.choices.append(own[backend](launch, main_pool, named))
            else:
                selection.choices.extend(_choices(backend, launch, main_pool, mpiexecs, named))
        except UnavailableError as error:
            if named:
                raise UnavailableError(f"cannot run {backend}: {error}") from None
            selection.skipped[backend] = str(error)
    if not selection.choices:
        raise UnavailableError(f"no backend can run; gloo: {selection.skipped['gloo']}")
    return selection
