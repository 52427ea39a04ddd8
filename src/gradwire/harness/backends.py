"""Which backends take part in a run, on which pool, and why the others do not."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from gradwire.benchmarks.fetch import tensorflow
from gradwire.comm.backends.registry import BACKENDS
from gradwire.comm.connect import why_unavailable
from gradwire.errors import UnavailableError, UsageError
from gradwire.harness.cases import Case, Source
from gradwire.harness.timing import comm_of
from gradwire.launch.external.detect import detect
from gradwire.launch.external.mpi import start_world
from gradwire.launch.local.mpiexec import find_mpiexec
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.pool import Launch
from gradwire.launch.rank import Rank
from gradwire.launch.ray.emulated import emulated_ray_pool
from gradwire.launch.ray.pool import ray_pool
from gradwire.launch.ray.session import room_for_objects
from gradwire.launch.topology import Layout
from gradwire.results.schema import LOCAL, TF_GRPC, Measurement
from gradwire.system.cores import share_out
from gradwire.units import format_size


@dataclass(frozen=True)
class Entrant:
    backend: str
    source: Source
    # What tells it from other entrants with the same backend.
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lineup:
    # The pool for all that needs no launcher of its own.
    home: Source
    entrants: list[Entrant]
    skipped: dict[str, str]
    # Whether the user chose the backends.
    named: bool

    def without(self, backend: str, reason: str) -> "Lineup":
        """For a backend that only the ranks, once started, could find unable to run."""
        rest = [entrant for entrant in self.entrants if entrant.backend != backend]
        if rest == self.entrants:
            return self
        if self.named:
            raise UnavailableError(f"cannot run {backend}: {reason}")
        return Lineup(self.home, rest, {**self.skipped, backend: reason}, named=False)

    def at(self, home: Source) -> "Lineup":
        """With other ranks in the place of the home pool's."""
        moved = [
            dataclasses.replace(each, source=home) if each.source is self.home else each
            for each in self.entrants
        ]
        return dataclasses.replace(self, home=home, entrants=moved)

    def on(self, layout: Layout) -> "Lineup":
        problem = layout.ranks[0].engine_problem
        return self.without("gradwire", problem) if problem else self

    def carrying(self, launch: Launch, nbytes: int) -> "Lineup":
        """For a run that has up to `nbytes` under way at once."""
        room = room_for_objects() // (len(launch.emulated) or 1)
        if launch.ray_address or nbytes <= room:
            return self
        return self.without(
            "ray",
            f"its object store needs {format_size(nbytes)} and has room for {format_size(room)}; "
            "use a smaller size, or a larger /dev/shm (in Docker, --shm-size)",
        )

    def skipped_cases(self, row: Callable[[str], Measurement]) -> list[Case]:
        cases = [Case(row(backend), self.home, []) for backend in self.skipped]
        for case, reason in zip(cases, self.skipped.values(), strict=True):
            case.drop(reason, skipped=True)
        return cases

    @property
    def sources(self) -> list[Source]:
        return list(dict.fromkeys([self.home, *(entrant.source for entrant in self.entrants)]))


def start_mpi(rank: Rank) -> None:
    try:
        comm_of(rank, "mpi")
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise UnavailableError(f"{reason}; install an MPI, or gradwire's extra 'mpich'") from None


def _own_mpi_pools(launch: Launch, programs: list[str], named: bool) -> list[Entrant]:
    found = [find_mpiexec(program) for program in programs or ["mpiexec"]]
    if len({mpi.library for mpi in found}) < len(found):
        raise UsageError("--mpiexec names the same MPI twice; compare those in two runs")
    if launch.emulated and any(mpi.is_open_mpi for mpi in found):
        raise UnavailableError("Open MPI cannot be forced onto an emulated link; use MPICH")
    return [
        Entrant(
            "mpi",
            Source(
                partial(LocalPool, launch, mpi, open_network=named),
                check=lambda pool: pool.call(start_mpi),
                optional=not named,
            ),
            {"library": mpi.library},
        )
        for mpi in found
    ]


def _inherited_mpi(launch: Launch, home: Source) -> Entrant:
    world = detect(os.environ)
    if world is None or world.launcher == "torchrun":
        raise UnavailableError(f"ranks started by {launch.launcher} cannot run it; use mpirun")
    if not launch.with_mpi:
        raise UnavailableError("MPI was not started; name it with --backend, under srun with --mpi")
    start_world(world, launch.timeout)
    from gradwire.comm.backends.mpi import library

    return Entrant("mpi", home, {"library": library()})


def _ray(launch: Launch, home: Source, named: bool) -> Entrant:
    if launch.launcher == "ray":
        return Entrant("ray", home)
    if launch.launcher != "local":
        raise UnavailableError(
            f"ranks started by {launch.launcher} are not Ray actors; use --ray-address instead"
        )
    # An actor would have one thread, and so compute more slowly than the other backends' ranks.
    launch = replace(launch, threads=launch.threads or share_out(launch.ranks)[0].threads)
    start = partial(emulated_ray_pool, launch) if launch.emulated else partial(ray_pool, launch)
    return Entrant("ray", Source(start, optional=not named))


def _tensorflow(launch: Launch, home: Source, named: bool) -> Entrant:
    if launch.launcher == "local":
        start = partial(LocalPool, launch, open_network=named, exposed=tensorflow.EXPOSURE)
        return Entrant(TF_GRPC, Source(start, lambda pool: pool.call(tensorflow.load), not named))
    if not named:
        raise UnavailableError(f"{tensorflow.EXPOSURE}; name it with --backend to accept that")
    warnings.warn(tensorflow.EXPOSURE, stacklevel=1)
    return Entrant(TF_GRPC, home)


def _entrants(
    backend: str, launch: Launch, home: Source, mpiexecs: list[str], named: bool
) -> list[Entrant]:
    if backend == LOCAL:
        return [Entrant(LOCAL, home)]
    # A Ray cluster's GPUs need not be on the machine that drives it.
    elsewhere = (backend, launch.launcher, launch.device) == ("nccl", "ray", "cuda")
    why = tensorflow.why_unavailable if backend == TF_GRPC else partial(why_unavailable, backend)
    if not elsewhere and (reason := why(launch.device)):
        raise UnavailableError(reason)
    if backend == "mpi" and launch.launcher == "local":
        return _own_mpi_pools(launch, mpiexecs, named)
    if backend == "mpi":
        return [_inherited_mpi(launch, home)]
    special = {"ray": _ray, TF_GRPC: _tensorflow}.get(backend)
    return [special(launch, home, named) if special else Entrant(backend, home)]


def line_up(
    launch: Launch,
    home: Source,
    backends: list[str],
    mpiexecs: list[str],
    offered: Sequence[str] = (*BACKENDS,),
) -> Lineup:
    """With no `backends`, all that are `offered` and can run do. One that is named must be able."""
    if mpiexecs and backends and "mpi" not in backends:
        raise UsageError("--mpiexec has no effect without mpi; add mpi to --backend")
    if mpiexecs and launch.launcher != "local":
        raise UsageError(f"--mpiexec has no effect under {launch.launcher}; leave it out")
    for backend in backends:
        if backend not in offered:
            raise UsageError(f"this command has no backend {backend!r}; use {', '.join(offered)}")
    lineup = Lineup(home, [], {}, named=bool(backends))
    for backend in backends or offered:
        named = lineup.named or (backend == "mpi" and bool(mpiexecs))
        try:
            lineup.entrants.extend(_entrants(backend, launch, home, mpiexecs, named))
        except UnavailableError as error:
            if named:
                raise UnavailableError(f"cannot run {backend}: {error}") from None
            lineup.skipped[backend] = str(error)
    if not lineup.entrants:
        raise UnavailableError(f"no backend can run; gloo: {lineup.skipped['gloo']}")
    return lineup
