"""Initialises MPI in ranks that the user's launcher, such as mpirun or srun, started."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import psutil

from gradwire.errors import UnavailableError
from gradwire.launch.external.detect import World
from gradwire.launch.local.mpiexec import mpi4py_settings

T = TypeVar("T")


_WATCHDOG = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[3], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[2]), 9)
"""


@contextlib.contextmanager
def _kill_after(timeout: float) -> Iterator[None]:
    """Kills this process, with a message, if the block takes longer than `timeout` seconds.

    MPI holds the GIL while it starts and cannot be interrupted, so another process keeps the time.
    """
    message = (
        f"gradwire: waited {timeout:g} s for MPI to start on every rank; set MASTER_ADDR and "
        "MASTER_PORT, and leave out the mpi backend, to have the missing rank named"
    )
    command = [sys.executable, "-P", "-c", _WATCHDOG, str(timeout), str(os.getpid()), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def start_world(world: World, timeout: float) -> Any:
    """Initialises MPI and returns COMM_WORLD, after checking that it has the launcher's size.

    An MPI that does not match the launcher would start a separate world in each process.
    """
    if world.launcher == "mpirun":
        with contextlib.suppress(psutil.Error):
            open_mpi = "OMPI_COMM_WORLD_SIZE" in os.environ
            program = psutil.Process(os.getppid()).exe()
            for name, value in mpi4py_settings(program, open_mpi).items():
                os.environ.setdefault(name, value)
    try:
        with _kill_after(timeout):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(
            f"mpi4py does not load ({str(error).splitlines()[0]}); install gradwire's extra 'mpi'"
        ) from None
    if MPI.COMM_WORLD.size != world.size:
        fix = "use the mpirun of the MPI that mpi4py loads"
        if world.launcher == "srun":
            fix = "give srun --mpi=pmi2 or --mpi=pmix"
        elif world.launcher != "mpirun":
            fix = "build mpi4py against your site's MPI"
        raise UnavailableError(
            f"{world.launcher} started {world.size} ranks but {MPI.get_vendor()[0]} sees "
            f"{MPI.COMM_WORLD.size}; {fix}"
        )
    return MPI.COMM_WORLD


def broadcast_from_rank0(world: World, value: T, timeout: float) -> T:
    """Returns rank 0's `value` on every rank. It is sent over MPI as JSON, never as a pickle."""
    try:
        comm = start_world(world, timeout)
    except UnavailableError as error:
        raise UnavailableError(f"{error}, or set MASTER_ADDR and MASTER_PORT") from None
    message = bytearray(msgspec.json.encode(value).ljust(65536))
    with _kill_after(timeout):
        comm.Bcast(message)
    received: T = msgspec.json.decode(message)
    return received
