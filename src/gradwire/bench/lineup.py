"""Which backends take part in a run, on which pool, and why the others do not."""

from dataclasses import dataclass, field
from functools import partial

import torch

from gradwire.bench.coordinator import Source
from gradwire.bench.timing import comm_of
from gradwire.comm.backends import BACKENDS, why_unavailable
from gradwire.errors import UnavailableError, UsageError
from gradwire.launch.local import LocalPool
from gradwire.launch.mpiexec import find_mpiexec
from gradwire.launch.pool import Launch
from gradwire.launch.rank import Rank
from gradwire.system.cgroup import free_memory
from gradwire.units import counted, format_size

# What a process holds once it has imported torch, less what it shares with others.
_PROCESS_BYTES = 150 * 10**6


@dataclass(frozen=True)
class Entrant:
    backend: str
    source: Source
    # What tells it from other entrants with the same backend.
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Lineup:
    # The pool for all that needs no launcher of its own.
    home: Source
    entrants: list[Entrant]
    skipped: dict[str, str]

    @property
    def sources(self) -> set[Source]:
        return {self.home, *(entrant.source for entrant in self.entrants)}


def start_mpi(rank: Rank) -> None:
    try:
        comm_of(rank, "mpi")
    except (ImportError, RuntimeError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise UnavailableError(f"{reason}; install an MPI, or gradwire's extra 'mpich'") from None


def _mpi_entrants(launch: Launch, programs: list[str], named: bool) -> list[Entrant]:
    found = [find_mpiexec(program) for program in programs or ["mpiexec"]]
    if len({mpi.library for mpi in found}) < len(found):
        raise UsageError("--mpiexec names the same MPI twice; compare those in two runs")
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


def _check_gpus(ranks: int) -> None:
    if (gpus := torch.cuda.device_count()) < ranks:
        fix = f"use --ranks {gpus}" if gpus else "install a CUDA build of torch on a GPU machine"
        raise UnavailableError(
            f"--device cuda needs a GPU for each of {counted(ranks, 'rank')}, and torch sees "
            f"{gpus}; {fix}, or use --device cpu"
        )


def line_up(launch: Launch, backends: list[str], mpiexecs: list[str]) -> Lineup:
    """With no `backends`, all that can run do. One that is named must be able to."""
    if launch.device == "cuda":
        _check_gpus(launch.ranks)
    if mpiexecs and backends and "mpi" not in backends:
        raise UsageError("--mpiexec has no effect without mpi; add mpi to --backend")
    lineup = Lineup(Source(partial(LocalPool, launch)), [], {})
    for backend in backends or BACKENDS:
        named = bool(backends) or (backend == "mpi" and bool(mpiexecs))
        try:
            if reason := why_unavailable(backend, launch.device):
                raise UnavailableError(reason)
            if backend == "mpi":
                lineup.entrants.extend(_mpi_entrants(launch, mpiexecs, named))
            else:
                lineup.entrants.append(Entrant(backend, lineup.home))
        except UnavailableError as error:
            if named:
                raise UnavailableError(f"cannot run {backend}: {error}") from None
            lineup.skipped[backend] = str(error)
    if not lineup.entrants:
        raise UnavailableError(f"no backend can run; gloo: {lineup.skipped['gloo']}")
    return lineup


def check_memory(launch: Launch, lineup: Lineup, size: int, copies: int) -> None:
    """Refuses a run in which each rank would hold `copies` of `size` bytes, over all pools."""
    needed = launch.ranks * len(lineup.sources) * _PROCESS_BYTES
    checks = [("memory", needed + launch.ranks * copies * size, free_memory())]
    if launch.device == "cuda":
        gpus = map(torch.cuda.get_device_properties, range(launch.ranks))
        checks = [
            ("memory", needed, free_memory()),
            ("each GPU", copies * size, min(gpu.total_memory for gpu in gpus)),
        ]
    for where, needed, free in checks:
        if needed > free:
            raise UsageError(
                f"{format_size(size)} on {counted(launch.ranks, 'rank')} needs about "
                f"{format_size(needed)} of {where}, which has {format_size(free)} free; "
                "use a smaller size or --dtype, fewer --ranks, or one --backend"
            )
