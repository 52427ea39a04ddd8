"""Runs Ray on emulated hosts, with a node on each and a driver on the first that relays calls.

The command itself is outside the emulated network, so it cannot be that driver.
"""

import os
import secrets
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from gradwire.errors import UnavailableError
from gradwire.launch.config import START_SECONDS, LaunchConfig
from gradwire.launch.local.emulation import host_address
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.local.supervisor import module_command
from gradwire.launch.pool import Pool
from gradwire.launch.rank import Rank
from gradwire.launch.ray.pool import RayPool, ray_pool
from gradwire.launch.ray.session import OWN_RAY_SETTINGS, object_store_bytes
from gradwire.system.network import endpoint

_HEAD = endpoint(host_address(0), 6379)


def start_node(rank: Rank, launch: LaunchConfig, token: str, head: bool) -> None:
    """Starts Ray's head on the first host if `head`, and otherwise a node on each other host."""
    host = rank.group.rank
    if head != (host == 0):
        return
    os.environ |= {"RAY_AUTH_TOKEN": token, **OWN_RAY_SETTINGS}
    os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
    command = [*module_command("gradwire.launch.ray.session"), "start", "--disable-usage-stats"]
    command += ["--head", "--include-dashboard=false"] if head else [f"--address={_HEAD}"]
    command += [
        f"--node-ip-address={host_address(host)}",
        f"--num-cpus={launch.emulated[host] * (launch.threads or 1)}",
        f"--object-store-memory={object_store_bytes(len(launch.emulated))}",
    ]
    if subprocess.run(command, timeout=START_SECONDS).returncode:
        raise UnavailableError(f"Ray did not start on emulated host {host}; try --verbose")


def start_actors(rank: Rank, launch: LaunchConfig) -> None:
    """Starts the pool of actors from the first host, which keeps it for later calls."""
    if rank.group.rank == 0:
        exits: ExitStack[bool | None] = rank.cached("exits", ExitStack)
        actors = ray_pool(replace(launch, ray_address=_HEAD))
        rank.cached("actors", lambda: exits.enter_context(actors))


def relay_call(rank: Rank, call: bytes) -> list[bytes]:
    """Passes an encoded call from the first host to the actors, and returns their values."""
    if rank.group.rank:
        return []
    actors: RayPool = rank.lookup("actors")
    results = rank.cached("relay", ThreadPoolExecutor).submit(actors._exchange, call)
    while not wait([results], timeout=1).done:  # the RayPool enforces the timeout
        rank.heartbeat()
    return results.result()


class _RelayPool(Pool):
    """Reaches the Ray actors through the local pool that has one rank on each emulated host."""

    def __init__(self, nodes: Pool) -> None:
        self._nodes = nodes

    def _exchange(self, call: bytes) -> list[bytes]:
        return self._nodes.call(relay_call, call)[0]

    def close(self, orderly: bool = True) -> None:
        self._nodes.close(orderly)


@contextmanager
def emulated_ray_pool(launch: LaunchConfig) -> Iterator[Pool]:
    """Starts a Ray cluster on emulated hosts, and yields a pool of actors on it."""
    hosts = len(launch.emulated)
    timeout = max(launch.timeout, START_SECONDS)
    with LocalPool(replace(launch, ranks=hosts, emulated=(1,) * hosts, timeout=timeout)) as nodes:
        token = secrets.token_hex()
        nodes.call(start_node, launch, token, head=True)
        nodes.call(start_node, launch, token, head=False)
        nodes.call(start_actors, launch)
        yield _RelayPool(nodes)
