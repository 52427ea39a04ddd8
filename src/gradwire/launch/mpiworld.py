"""Starting MPI in ranks that the user's mpirun or srun started."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import psutil

from gradwire.errors import UnavailableError
from gradwire.launch.detect import World
from gradwire.launch.mpiexec import library_setting

T = TypeVar("T")


@contextlib.contextmanager
def _within(timeout: float) -> Iterator[None]:
    """MPI cannot be interrupted while it starts, so a deadline has to end the process."""

    def give_up() -> None:
        print(
            f"gradwire: waited {timeout:g} s for MPI to start on every rank; set MASTER_ADDR and "
            "MASTER_PORT, and leave out the mpi backend, to have the missing rank named",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)

    timer = threading.Timer(timeout, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def start_world(world: World, timeout: float) -> Any:
    """MPI's world, if it is the launcher's. An MPI of another make would start one of its own."""
    if world.launcher == "mpirun":
        with contextlib.suppress(psutil.Error):
            open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
            for name, value in library_setting(
                psutil.Process(os.getppid()).exe(), open_mpi
            ).items():
                os.environ.setdefault(name, value)
    try:
        with _within(timeout):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            f"mpi4py does not load ({str(error).splitlines()[0]}); install gradwire's extra 'mpi'"
        ) from None
    if MPI.COMM_WORLD.size != world.size:
        fix = "use the mpirun of the MPI that mpi4py loads"
        if world.launcher == "srun":
            fix = "give srun --mpi=pmi2 or --mpi=pmix"
        raise UnavailableError(
            f"{world.launcher} started {world.size} ranks but {MPI.get_vendor()[0]} sees "
            f"{MPI.COMM_WORLD.size}; {fix}"
        )
    return MPI.COMM_WORLD


def broadcast_from_first(world: World, value: T, timeout: float) -> T:
    """Plain data, not a pickle."""
    try:
        comm = start_world(world, timeout)
    except UnavailableError as error:
        raise UnavailableError(f"{error}, or set MASTER_ADDR and MASTER_PORT") from None
    message = bytearray(msgspec.json.encode(value).ljust(65536))
    with _within(timeout):
        comm.Bcast(message)
    received: T = msgspec.json.decode(message)
    return received
