"""The program of a rank that the local launcher started, directly or through mpiexec."""

import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import msgspec

from gradwire.launch.calls import Beat, perform
from gradwire.launch.channel import Channel
from gradwire.launch.pool import START_SECONDS, Launch
from gradwire.system.cores import Share
from gradwire.system.imports import for_good

_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


class Seat(msgspec.Struct):
    launch: Launch
    share: Share


def _serve(channel: Channel, folder: Path, index: int, seat: Seat) -> None:
    # Before torch loads, since its thread pools take their size and cores from here.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, seat.share.cores)
    threads = seat.launch.threads or seat.share.threads
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)

    with for_good():
        from torch.distributed import FileStore

        from gradwire.launch.rank import Rank

    last_beat = time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > 1:
            last_beat = time.monotonic()
            channel.post(Beat())

    # Not a TCPStore, which listens on every interface.
    store = FileStore(str(folder / "store"), -1)
    store.set_timeout(timedelta(seconds=seat.launch.timeout))
    rank = Rank(seat.launch, index, index, threads, store, beat)
    channel.post(Beat())
    try:
        while True:
            channel.post(perform(rank, channel.receive()))
    except (EOFError, ConnectionError):
        rank.close()


def main() -> None:
    folder, *given = sys.argv[1:]
    told = given or [os.environ[name] for name in _MPI_RANK_VARIABLES if name in os.environ]
    if not told:
        sys.exit(f"mpiexec set none of {', '.join(_MPI_RANK_VARIABLES)}")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(START_SECONDS)
        connection.connect(str(Path(folder, "control")))
        channel = Channel(connection)
        channel.post((int(told[0]), os.getpid()))
        seat = msgspec.msgpack.decode(channel.receive(), type=Seat)
        # The wait for the next call ends when the coordinator does.
        connection.settimeout(None)
        _serve(channel, Path(folder), int(told[0]), seat)


if __name__ == "__main__":
    main()
