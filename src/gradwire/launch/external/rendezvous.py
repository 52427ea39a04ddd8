"""How ranks on several hosts reach a common store, and which interface each then uses."""

import dataclasses
import os
import socket
import time
from datetime import timedelta

import torch
from torch.distributed import PrefixStore, Store, TCPStore

from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import UnavailableError, WaitTimeoutError
from gradwire.launch.external.detect import World
from gradwire.launch.external.mpi import broadcast_from_first
from gradwire.system import network
from gradwire.system.cgroup import read
from gradwire.system.files import user_path


def serve_store(listener: socket.socket, timeout: float) -> Store:
    """On our own socket, since a TCPStore left to itself listens on every interface."""
    address, port = listener.getsockname()[:2]
    host = {"0.0.0.0": network.LOOPBACK, "::": "::1"}.get(address, address)
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_store(names: list[str], port: int, timeout: float) -> tuple[Store, str]:
    """The store, and the first of its host's addresses that answered."""
    deadline, problem = time.monotonic() + timeout, "the name does not resolve"
    while time.monotonic() < deadline:
        for address in (address for name in names for address in network.resolve(name)):
            try:
                socket.create_connection((address, port), min(timeout, 3)).close()
            except OSError as error:
                problem = error.strerror or str(error)
            else:
                return TCPStore(address, port, timeout=timedelta(seconds=timeout)), address
        time.sleep(0.2)
    raise WaitTimeoutError(
        f"waited {timeout:g} s for rank 0 at {names[0]}:{port} ({problem}); "
        "after this timeout, check that it was started, or set MASTER_ADDR and MASTER_PORT to "
        "where it can be reached"
    )


def _listen(world: World, address: str, port: int) -> socket.socket:
    # The others may know this host by any of its addresses.
    everywhere = "::" if ":" in address else "0.0.0.0"
    try:
        return network.listen(network.LOOPBACK if world.one_node else everywhere, port)
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on port {port}: {error.strerror}; set MASTER_PORT to a free one"
        ) from None


def _open_store(world: World, timeout: float) -> tuple[Store, str]:
    agents = world.launcher == "torchrun" and os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"
    name, port = world.master or (socket.gethostname(), 0)
    names = [network.LOOPBACK if world.one_node and not agents else name]
    listener = None
    if world.rank == 0 and not agents:
        listener = _listen(world, next(iter(network.resolve(names[0])), ""), port)
        port = listener.getsockname()[1]
    if world.master is None:
        # A host's name may resolve to loopback or to nothing, so its addresses follow it.
        own = [address for address in network.addresses() if not network.is_loopback(address)]
        (name, others, port) = broadcast_from_first(world, (name, own, port), timeout)
        if not world.one_node:
            # A container bridge has the same address on every host, and leads nowhere.
            names = [name, *sorted(others, key=own.__contains__)]
    if listener:
        return serve_store(listener, timeout), network.LOOPBACK
    return reach_store(names, port, timeout)


def join_world(world: World, timeout: float) -> Group:
    """All of the launcher's ranks. The address is the one that routes to the others."""
    store, master = _open_store(world, timeout)
    # torchrun's store outlives a command, and may serve another after it.
    restarts = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    visit = store.add(f"gradwire/{restarts}/visits/{world.rank}", 1)
    store = PrefixStore(f"gradwire/{restarts}/{visit}", store)
    group = Group(world.rank, world.size, store, timeout, torch.device("cpu"))
    address = network.LOOPBACK if world.one_node else network.address_toward(master)
    everyone = StoreAllGather(group.with_prefix("addresses")).exchange(address, str)
    remote = next((each for each in everyone if not network.is_loopback(each)), None)
    # On the rendezvous's own host the route to it says nothing, so take the route to another.
    if remote and network.is_loopback(address):
        address = network.address_toward(remote)
    return dataclasses.replace(group, address=address)


def with_users_interface(group: Group) -> Group:
    """GLOO_SOCKET_IFNAME wins over the route, as it would in the user's own job."""
    interfaces = network.named_interfaces()
    if not interfaces:
        files = (os.getenv("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf")
        if not any("NCCL_SOCKET_IFNAME" in read(user_path(file)) for file in files):
            routed = network.addresses().get(group.address, "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={routed}")
        return group
    first, *_ = (network.address_of(interface) for interface in interfaces)
    return dataclasses.replace(group, address=first, interfaces=interfaces)
