"""Ranks that the user's launcher, such as torchrun, started. The first also coordinates."""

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
from gradwire.launch.external.detect import World
from gradwire.launch.external.mpi import start_world
from gradwire.launch.external.rendezvous import join_world, with_users_interface
from gradwire.launch.pool import LaunchConfig
from gradwire.launch.rank import Rank
from gradwire.system import network
from gradwire.system.cores import threads_among, usable_cores
from gradwire.units import ranks_text


class ExternalPool(ChannelPool):
    """Rank 0's own calls run on a thread, so that it can report while they are stuck."""

    def __init__(
        self, launch: LaunchConfig, others: dict[int, Channel], work: Callable[[Channel], object]
    ) -> None:
        super().__init__(launch)
        ours, theirs = socket.socketpair()
        self._channels = {0: Channel(ours), **others}
        self._thread = threading.Thread(target=work, args=[Channel(theirs)], daemon=True)
        self._thread.start()

    def _loss(self, vanished: list[int]) -> GradwireError:
        return RankError(f"rank {vanished[0]} died; {self._launch.launcher}'s own log may say why")

    def close(self, orderly: bool = True) -> None:
        self._hang_up()
        self._thread.join(10 if orderly else 0.5)


def _gather_channels(listener: socket.socket, token: bytes, everyone: Group) -> dict[int, Channel]:
    channels: dict[int, Channel] = {}
    deadline = time.monotonic() + everyone.timeout
    while absent := [rank for rank in range(1, everyone.size) if rank not in channels]:
        try:
            rank, connection = network.next_caller(listener, token, deadline)
        except TimeoutError:
            raise WaitTimeoutError(
                f"{ranks_text(absent)} did not reach rank 0 at {everyone.address}; "
                "after this timeout, check the firewall"
            ) from None
        connection.settimeout(everyone.timeout)
        channels[rank] = Channel(connection)
    return channels


def join(world: World, launch: LaunchConfig) -> ExternalPool | None:
    """Rank 0 gets the pool. The others serve it, and get None when it is over."""
    everyone = join_world(world, launch.timeout)
    if launch.with_mpi:
        # On the main thread, which has to finalise it. Rank 0 reports a failure when it asks again.
        with contextlib.suppress(UnavailableError):
            start_world(world, launch.timeout)
    hosts = find_hosts(everyone.with_prefix("hosts"))
    host = hosts[host_of(hosts, world.rank)]
    # Fewer ranks than the launcher's fill its hosts in order.
    members = sorted([rank for each in hosts for rank in each][: launch.ranks])
    neighbours = [rank for rank in host if rank in members]
    roll = StoreAllGather(everyone.with_prefix("control"))
    affinities = roll.exchange(usable_cores(), list[int])

    def make_rank(heartbeat: Callable[[], None]) -> Rank:
        threads = threads_among([affinities[rank] for rank in neighbours])
        group = with_users_interface(everyone.subset(members))
        local = neighbours.index(world.rank)
        if world.launcher == "torchrun":
            local = int(os.getenv("LOCAL_RANK", local))
        return Rank(launch, group, local, launch.threads or threads, heartbeat)

    if world.rank:
        address, port, token = roll.exchange(("", 0, b""), tuple[str, int, bytes])[0]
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
    with network.listen(everyone.address) as listener:
        roll.exchange((everyone.address, listener.getsockname()[1], token), tuple[str, int, bytes])
        channels = _gather_channels(listener, token, everyone)
    others = {index: channels.pop(rank) for index, rank in enumerate(members) if rank}
    for spare in channels.values():
        spare.socket.close()
    return ExternalPool(launch, others, lambda channel: serve(channel, make_rank))
