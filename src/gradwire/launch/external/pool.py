"""Makes a pool of ranks that the user's launcher started, with rank 0 as the coordinator too."""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable

from gradwire.comm.group import Group, host_of
from gradwire.comm.host_discovery import find_hosts
from gradwire.comm.store import StoreAllGather
from gradwire.errors import GradwireError, RankError, UnavailableError, WaitTimeoutError
from gradwire.launch.channel import Channel
from gradwire.launch.channel_pool import ChannelPool, serve
from gradwire.launch.config import LaunchConfig
from gradwire.launch.external.detect import World
from gradwire.launch.external.mpi import start_world
from gradwire.launch.external.rendezvous import rendezvous
from gradwire.launch.rank import Rank, select_interface
from gradwire.system import network
from gradwire.system.cores import threads_for_external_rank, usable_cores
from gradwire.units import ranks_text


class ExternalPool(ChannelPool):
    """Sends calls from rank 0 to itself and to the other ranks of the launcher's job.

    Rank 0 serves its own calls by running `worker` on a thread, so that it can report an error
    while they are stuck.
    """

    def __init__(
        self, launch: LaunchConfig, others: dict[int, Channel], worker: Callable[[Channel], object]
    ) -> None:
        super().__init__(launch)
        ours, theirs = socket.socketpair()
        self._channels = {0: Channel(ours), **others}
        self._thread = threading.Thread(target=worker, args=[Channel(theirs)], daemon=True)
        self._thread.start()

    def _exit_error(self, disconnected: list[int]) -> GradwireError:
        launcher = self._launch.launcher
        return RankError(f"rank {disconnected[0]} died; {launcher}'s own log may say why")

    def close(self, orderly: bool = True) -> None:
        self._disconnect()
        self._thread.join(10 if orderly else 0.5)


def _accept_channels(listener: socket.socket, token: bytes, group: Group) -> dict[int, Channel]:
    """Accepts a connection from every other rank, and returns their channels by rank."""
    channels: dict[int, Channel] = {}
    deadline = time.monotonic() + group.timeout
    while missing := [rank for rank in range(1, group.size) if rank not in channels]:
        try:
            rank, connection = network.next_caller(listener, token, deadline)
        except TimeoutError:
            raise WaitTimeoutError(
                f"{ranks_text(missing)} did not reach rank 0 at {group.address}; "
                "after this timeout, check the firewall"
            ) from None
        connection.settimeout(group.timeout)
        channels[rank] = Channel(connection)
    return channels


def join(world: World, launch: LaunchConfig) -> ExternalPool | None:
    """Joins the launcher's job, and returns the pool on rank 0.

    The other ranks serve its calls, and return None when it closes.
    """
    group = rendezvous(world, launch.timeout)
    if launch.with_mpi:
        # MPI starts here because the main thread has to finalise it. If it fails, rank 0 reports
        # that later, when it tries again.
        with contextlib.suppress(UnavailableError):
            start_world(world, launch.timeout)
    hosts = find_hosts(group.with_prefix("hosts"))
    host = hosts[host_of(hosts, world.rank)]
    # If fewer ranks are wanted than the launcher started, they fill its hosts in order.
    members = sorted([rank for ranks in hosts for rank in ranks][: launch.ranks])
    local_members = [rank for rank in host if rank in members]
    all_gather = StoreAllGather(group.with_prefix("control"))
    affinities = all_gather.exchange(usable_cores(), list[int])

    def make_rank(heartbeat: Callable[[], None]) -> Rank:
        threads = threads_for_external_rank([affinities[rank] for rank in local_members])
        subset = select_interface(group.subset(members))
        local_rank = local_members.index(world.rank)
        if world.launcher == "torchrun":
            local_rank = int(os.getenv("LOCAL_RANK", local_rank))
        return Rank(launch, subset, local_rank, launch.threads or threads, heartbeat)

    if world.rank:
        address, port, token = all_gather.exchange(("", 0, b""), tuple[str, int, bytes])[0]
        try:
            connection = network.dial(address, port, token, world.rank, launch.timeout)
        except OSError as error:
            raise RankError(
                f"cannot reach rank 0 at {address}:{port} ({error}); check the firewall"
            ) from None
        with connection:
            if world.rank in members and not serve(Channel(connection), make_rank):
                raise RankError("the run failed or rank 0 died; see rank 0's output")
        return None
    token = secrets.token_bytes()
    with network.listen(group.address) as listener:
        all_gather.exchange(
            (group.address, listener.getsockname()[1], token), tuple[str, int, bytes]
        )
        channels = _accept_channels(listener, token, group)
    others = {index: channels.pop(rank) for index, rank in enumerate(members) if rank}
    for unused in channels.values():
        unused.socket.close()
    return ExternalPool(launch, others, lambda channel: serve(channel, make_rank))
