"""Connects the ranks of an external launcher to a common store, and finds each one's address."""

import dataclasses
import os
import socket

import torch
from torch.distributed import PrefixStore, Store

from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError
from gradwire.launch.external.detect import World
from gradwire.launch.external.mpi import broadcast_from_rank0
from gradwire.launch.store import connect_store, serve_store
from gradwire.system import network


def _listen(world: World, address: str, port: int) -> socket.socket:
    """Opens the store's socket: on loopback for one node, and on every interface otherwise."""
    # The others may know this host by any of its addresses.
    everywhere = "::" if ":" in address else "0.0.0.0"
    try:
        return network.listen(network.LOOPBACK if world.one_node else everywhere, port)
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on port {port}: {error.strerror}; set MASTER_PORT to a free one"
        ) from None


def _open_store(world: World, timeout: float) -> tuple[Store, str]:
    """Returns the job's store, and the address at which this rank reaches it.

    Rank 0 hosts the store unless torchrun's agent does. If the launcher names no address for it,
    rank 0 broadcasts its own through MPI.
    """
    on_agent = world.launcher == "torchrun" and os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
    name, port = world.master or (socket.gethostname(), 0)
    names = [network.LOOPBACK if world.one_node and not on_agent else name]
    listener = None
    if world.rank == 0 and not on_agent:
        listener = _listen(world, next(iter(network.resolve(names[0])), ""), port)
        port = listener.getsockname()[1]
    if world.master is None:
        # A host's name may resolve to loopback or to nothing, so its addresses are sent too.
        own = [address for address in network.addresses() if not network.is_loopback(address)]
        (name, others, port) = broadcast_from_rank0(world, (name, own, port), timeout)
        if not world.one_node:
            # A container bridge has the same address on every host, so the addresses that this
            # host also has are tried last.
            names = [name, *sorted(others, key=own.__contains__)]
    if listener:
        return serve_store(listener, timeout), network.LOOPBACK
    return connect_store(names, port, timeout)


def rendezvous(world: World, timeout: float) -> Group:
    """Returns the group of all the launcher's ranks, with the address that routes to the others."""
    store, master = _open_store(world, timeout)
    # torchrun's store can outlive a command and serve another, so each gets a prefix of its own.
    restarts = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    attempt = store.add(f"gradwire/{restarts}/visits/{world.rank}", 1)
    store = PrefixStore(f"gradwire/{restarts}/{attempt}", store)
    group = Group(world.rank, world.size, store, timeout, torch.device("cpu"))
    address = network.LOOPBACK if world.one_node else network.address_toward(master)
    addresses = StoreAllGather(group.with_prefix("addresses")).exchange(address, str)
    remote = next((other for other in addresses if not network.is_loopback(other)), None)
    # On the store's own host the route to the store is loopback, so use the route to another host.
    if remote and network.is_loopback(address):
        address = network.address_toward(remote)
    return dataclasses.replace(group, address=address)
