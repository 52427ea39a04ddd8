"""Runs one rank that the local launcher started, directly or through mpiexec."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import msgspec

from gradwire.launch.channel import Channel
from gradwire.launch.channel_pool import serve
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.local.emulation import enter_host, host_address
from gradwire.system.cores import CoreShare
from gradwire.system.imports import exit_if_a_library_fails, freeze_gc
from gradwire.system.network import LOOPBACK

_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


class WorkerConfig(msgspec.Struct):
    """Carries the launch settings and a rank's cores to that rank when it connects."""

    launch: LaunchConfig
    share: CoreShare


def _serve(channel: Channel, folder: Path, index: int, config: WorkerConfig) -> None:
    """Sets up this rank's cores, network and group, loads torch, and then answers calls."""
    # This comes before torch loads, since its thread pools take their size and cores from it.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, config.share.cores)
    threads = config.launch.threads or config.share.threads
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)

    host, address = config.launch.emulated_host(index), LOOPBACK
    if host is not None:
        address = host_address(host)
        enter_host(folder, host)

    with exit_if_a_library_fails(), freeze_gc():
        import torch
        from torch.distributed import FileStore

        from gradwire.comm.group import Group
        from gradwire.launch.rank import Rank

    launch = config.launch
    # A TCPStore would listen on every interface.
    store = FileStore(str(folder / "store"), -1)
    store.set_timeout(timedelta(seconds=launch.timeout))
    group = Group(index, launch.ranks, store, launch.timeout, torch.device("cpu"), address)
    serve(channel, lambda heartbeat: Rank(launch, group, index, threads, heartbeat, host))


def run_worker(folder: Path, index: int) -> None:
    """Connects to the launcher's socket in `folder`, and serves as rank `index` until it closes."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(START_SECONDS)
        connection.connect(str(folder / "control"))
        channel = Channel(connection)
        channel.send_object((index, os.getpid()))
        config = channel.receive_object(WorkerConfig)
        _serve(channel, folder, index, config)


def main() -> None:
    folder, *arguments = sys.argv[1:]
    ranks = arguments or [os.environ[name] for name in _MPI_RANK_VARIABLES if name in os.environ]
    if not ranks:
        sys.exit(f"mpiexec set none of {', '.join(_MPI_RANK_VARIABLES)}")
    run_worker(Path(folder), int(ranks[0]))


if __name__ == "__main__":
    main()
