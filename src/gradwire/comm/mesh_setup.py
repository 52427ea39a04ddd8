"""Opens a TCP connection from each rank to every rank of the other hosts.

Ranks find each other through the group's store. A listener is bound to one interface, drops any
caller that lacks its random token, and is closed once all have connected.
"""

import contextlib
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import NamedTuple

from gradwire.comm.group import Group, host_of
from gradwire.comm.store import StoreAllGather
from gradwire.errors import RankError, UnavailableError
from gradwire.system import network

# Every listener is open before any rank connects, so only a firewall makes that take long.
_CONNECT_SECONDS = 10.0
_PARALLEL_CONNECTS = 16


class Connections(NamedTuple):
    """Holds this rank's connections. The lists are by rank, and one of this host has no socket."""

    sockets: list[socket.socket | None]
    hosts: list[str]
    interface: str


class _Endpoint(NamedTuple):
    """Says where a rank listens, or else why it cannot."""

    problem: str
    host: str
    address: str = ""
    port: int = 0
    token: bytes = b""


def _own_address(group: Group) -> str:
    """Returns the address that the group names, or else the one that torch's Gloo would use."""
    if group.interfaces:
        return network.address_of(group.interfaces[0])
    if group.address:
        return group.address
    own = network.addresses()
    named = (
        each
        for each in network.resolve(socket.gethostname())
        if each in own or network.is_loopback(each)
    )
    return next(named, network.LOOPBACK)


def _require_same_version(group: Group, ranks: StoreAllGather) -> None:
    own = version("gradwire")
    for rank, theirs in enumerate(ranks.exchange(own, str)):
        if theirs != own:
            raise RankError(
                f"rank {group.name_of(group.rank)} has gradwire {own}, but rank "
                f"{group.name_of(rank)} has {theirs}; install the same version on all hosts"
            )


def _connect(
    group: Group,
    peers: list[int],
    listener: socket.socket,
    endpoints: list[_Endpoint],
    sockets: list[socket.socket | None],
) -> str:
    """Connects to the lower ranks and accepts the higher ones. Returns any problem as text."""
    seconds = min(_CONNECT_SECONDS, group.timeout / 2)
    deadline = time.monotonic() + seconds

    def call(peer: int) -> str:
        _, host, address, port, token = endpoints[peer]
        try:
            left = max(deadline - time.monotonic(), 0.01)
            sockets[peer] = network.dial(address, port, token, group.rank, left)
        except OSError as error:
            where = f"{host} ({network.endpoint(address, port)})"
            return f"cannot reach rank {group.name_of(peer)} on {where}: {error}"
        return ""

    callers = {peer for peer in peers if peer > group.rank}
    with ThreadPoolExecutor(_PARALLEL_CONNECTS) as pool:
        calls = pool.map(call, [peer for peer in peers if peer < group.rank])
        with contextlib.suppress(OSError):
            while callers:
                caller, connection = network.next_caller(
                    listener, endpoints[group.rank].token, deadline
                )
                if caller in callers:
                    callers.remove(caller)
                    sockets[caller] = connection
                else:
                    connection.close()
        silent = f"got no call from rank {group.name_of(min(callers))}" if callers else ""
        return next(filter(None, calls), silent)


def _require_no_problem(group: Group, problems: list[str]) -> None:
    # The highest rank has opened the most connections, so it knows best why one failed.
    for rank, problem in reversed([*enumerate(problems)]):
        if problem:
            raise UnavailableError(f"rank {group.name_of(rank)} {problem}")


def connect_hosts(group: Group, hosts: list[list[int]]) -> Connections:
    """Returns this rank's connections. All ranks must call it.

    If any two ranks cannot connect, all raise UnavailableError.
    """
    ranks, local = StoreAllGather(group), {*hosts[host_of(hosts, group.rank)]}
    _require_same_version(group, ranks)
    sockets: list[socket.socket | None] = [None] * group.size
    with contextlib.ExitStack() as stack:
        try:
            address = _own_address(group)
            listener = stack.enter_context(network.listen(address))
            own = _Endpoint(
                "", socket.gethostname(), address, listener.getsockname()[1], secrets.token_bytes()
            )
        except (OSError, UnavailableError) as error:
            own = _Endpoint(f"cannot listen: {error}", socket.gethostname())
        endpoints = ranks.exchange(own, _Endpoint)
        _require_no_problem(group, [each.problem for each in endpoints])
        try:
            peers = [rank for rank in range(group.size) if rank not in local]
            problem = _connect(group, peers, listener, endpoints, sockets)
            listener.close()
            _require_no_problem(group, ranks.exchange(problem, str))
        except BaseException:
            for each in filter(None, sockets):
                each.close()
            raise
    # Containers and emulated hosts may all have the same name.
    names = [f"{each.host} ({each.address})" for each in endpoints]
    return Connections(sockets, names, network.addresses().get(address, address))
