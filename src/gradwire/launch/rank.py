"""Sets up a rank's device and network interface, and holds its state, under any launcher."""

import dataclasses
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from gradwire.comm.connect import engine_problem
from gradwire.comm.group import Group
from gradwire.comm.host_discovery import find_hosts
from gradwire.errors import UnavailableError
from gradwire.launch.config import LaunchConfig
from gradwire.system import network
from gradwire.system.files import read_or_empty, user_path

T = TypeVar("T")


def _select_device(kind: str, local_index: int) -> torch.device:
    """Returns this rank's device, and makes it the current CUDA device if it is a GPU."""
    if kind == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    # Slurm and Ray can show each rank its own GPU alone.
    index = 0 if gpus == 1 else local_index
    if index >= gpus:
        raise UnavailableError(
            f"--device cuda needs GPU {index} of {socket.gethostname()}, and torch sees {gpus}; "
            "start fewer ranks there, or use --device cpu"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def select_interface(group: Group) -> Group:
    """Returns `group` on the interfaces that GLOO_SOCKET_IFNAME names, if the user has set it.

    That variable overrides the routing table, as it would in the user's own job. Without it, the
    group keeps its address, and NCCL is pointed at the same interface unless the user has chosen
    one.
    """
    interfaces = network.named_interfaces()
    if not interfaces:
        files = (os.getenv("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf")
        if not any("NCCL_SOCKET_IFNAME" in read_or_empty(user_path(file)) for file in files):
            routed = network.addresses().get(group.address, "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={routed}")
        return group
    # Every interface is looked up, so that one without an address raises an error.
    first, *_ = (network.address_of(interface) for interface in interfaces)
    return dataclasses.replace(group, address=first, interfaces=interfaces)


class Rank:
    """Holds one rank's group and cached objects. `Pool.call` passes it as the first argument."""

    def __init__(
        self,
        launch: LaunchConfig,
        group: Group,
        local_index: int,
        threads: int,
        heartbeat: Callable[[], None],
        emulated_host: int | None = None,
    ) -> None:
        """Selects the device and sets the number of threads.

        `local_index` is the rank's position on its host. `heartbeat` tells the coordinator that a
        long call is making progress.
        """
        self.group = dataclasses.replace(group, device=_select_device(launch.device, local_index))
        torch.set_num_threads(threads)
        self.heartbeat, self.emulated_host = heartbeat, emulated_host
        self._cache: dict[object, Any] = {}
        self._exits = ExitStack()

    @property
    def hosts(self) -> list[list[int]]:
        """Returns the ranks of each host. The first use is a collective call."""
        return self.cached("hosts", lambda: find_hosts(self.group.with_prefix("hosts")))

    @property
    def engine_problem(self) -> str | None:
        """Returns why the C++ engine cannot run, or None. The first use is a collective call."""
        return self.cached("engine", lambda: engine_problem(self.group.with_prefix("engine")))

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """Returns the object under `key`, creating it on first use. It is closed with the rank."""
        if key not in self._cache:
            created = self._cache[key] = make()
            if close := getattr(created, "close", None):
                self._exits.callback(close)
        value: T = self._cache[key]
        return value

    def lookup(self, key: object) -> Any:
        """Returns the object that an earlier call of `cached` created under `key`."""
        return self._cache[key]

    def close(self) -> None:
        self._exits.close()
        self._cache.clear()
