"""Which backends take part in a run, on which pool, and why the others do not."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradwire.bench.cases import Source
from gradwire.bench.timing import comm_of
from gradwire.comm.backends import BACKENDS, why_unavailable
from gradwire.errors import UnavailableError, UsageError
from gradwire.launch.detect import detect
from gradwire.launch.local import LocalPool
from gradwire.launch.mpiexec import find_mpiexec
from gradwire.launch.mpiworld import start_world
from gradwire.launch.pool import Launch
from gradwire.launch.rank import Rank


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
    from gradwire.comm.mpi import library

    return Entrant("mpi", home, {"library": library()})


def line_up(launch: Launch, home: Source, backends: list[str], mpiexecs: list[str]) -> Lineup:
    """With no `backends`, all that can run do. One that is named must be able to."""
    if mpiexecs and backends and "mpi" not in backends:
        raise UsageError("--mpiexec has no effect without mpi; add mpi to --backend")
    if mpiexecs and launch.launcher != "local":
        raise UsageError(f"--mpiexec has no effect under {launch.launcher}; leave it out")
    lineup = Lineup(home, [], {}, named=bool(backends))
    for backend in backends or BACKENDS:
        named = lineup.named or (backend == "mpi" and bool(mpiexecs))
        try:
            # A Ray cluster's GPUs need not be on the machine that drives it.
            elsewhere = (backend, launch.launcher, launch.device) == ("nccl", "ray", "cuda")
            if not elsewhere and (reason := why_unavailable(backend, launch.device)):
                raise UnavailableError(reason)
            if backend != "mpi":
                lineup.entrants.append(Entrant(backend, home))
            elif launch.launcher == "local":
                lineup.entrants.extend(_own_mpi_pools(launch, mpiexecs, named))
            else:
                lineup.entrants.append(_inherited_mpi(launch, home))
        except UnavailableError as error:
            if named:
                raise UnavailableError(f"cannot run {backend}: {error}") from None
            lineup.skipped[backend] = str(error)
    if not lineup.entrants:
        raise UnavailableError(f"no backend can run; gloo: {lineup.skipped['gloo']}")
    return lineup
