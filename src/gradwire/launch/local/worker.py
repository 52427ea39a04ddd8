"""The program of a rank that the local launcher started, directly or through mpiexec."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import msgspec

from gradwire.launch.channel import Channel
from gradwire.launch.channel_pool import serve
from gradwire.launch.local.emulation import enter_host, host_address
from gradwire.launch.pool import START_SECONDS, LaunchConfig
from gradwire.system.cores import Share
from gradwire.system.imports import exit_if_a_library_fails, freeze_gc
from gradwire.system.network import LOOPBACK

_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


class WorkerConfig(msgspec.Struct):
    launch: LaunchConfig
    share: Share


def _serve(channel: Channel, folder: Path, index: int, seat: WorkerConfig) -> None:
    # Before torch loads, since its thread pools take their size and cores from here.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, seat.share.cores)
    threads = seat.launch.threads or seat.share.threads
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)

    host, address = seat.launch.emulated_host(index), LOOPBACK
    if host is not None:
        address = host_address(host)
        enter_host(folder, host)

    with exit_if_a_library_fails(), freeze_gc():
        import torch
        from torch.distributed import FileStore

        from gradwire.comm.group import Group
        from gradwire.launch.rank import Rank

    launch = seat.launch
    # Not a TCPStore, which listens on every interface.
    store = FileStore(str(folder / "store"), -1)
    store.set_timeout(timedelta(seconds=launch.timeout))
    group = Group(index, launch.ranks, store, launch.timeout, torch.device("cpu"), address)
    serve(channel, lambda heartbeat: Rank(launch, group, index, threads, heartbeat, host))


def work(folder: Path, index: int) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(START_SECONDS)
        connection.connect(str(folder / "control"))
        channel = Channel(connection)
        channel.post((index, os.getpid()))
        seat = msgspec.msgpack.decode(channel.receive(), type=WorkerConfig)
        _serve(channel, folder, index, seat)


def main() -> None:
    folder, *given = sys.argv[1:]
    told = given or [os.environ[name] for name in _MPI_RANK_VARIABLES if name in os.environ]
    if not told:
        sys.exit(f"mpiexec set none of {', '.join(_MPI_RANK_VARIABLES)}")
    work(Path(folder), int(told[0]))


if __name__ == "__main__":
    main()
