"""What a function sees of the rank that it runs on, whoever started it."""

import dataclasses
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from gradwire.comm.connect import engine_problem
from gradwire.comm.group import Group
from gradwire.comm.host_discovery import find_hosts
from gradwire.errors import UnavailableError
from gradwire.launch.pool import LaunchConfig

T = TypeVar("T")


def _device(kind: str, local_index: int) -> torch.device:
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


class Rank:
    def __init__(
        self,
        launch: LaunchConfig,
        group: Group,
        local_index: int,
        threads: int,
        heartbeat: Callable[[], None],
        emulated_host: int | None = None,
    ) -> None:
        """`heartbeat` tells the coordinator that a long call is making progress."""
        self.group = dataclasses.replace(group, device=_device(launch.device, local_index))
        torch.set_num_threads(threads)
        self.heartbeat, self.emulated_host = heartbeat, emulated_host
        self._cache: dict[object, Any] = {}
        self._exits = ExitStack()

    @property
    def hosts(self) -> list[list[int]]:
        """The ranks of each host. The first use is a collective call."""
        return self.cached("hosts", lambda: find_hosts(self.group.with_prefix("hosts")))

    @property
    def engine_problem(self) -> str | None:
        """The first use is a collective call."""
        return self.cached("engine", lambda: engine_problem(self.group.with_prefix("engine")))

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """Makes something once and holds it between calls. It is closed with the rank."""
        if key not in self._cache:
            made = self._cache[key] = make()
            if close := getattr(made, "close", None):
                self._exits.callback(close)
        kept: T = self._cache[key]
        return kept

    def lookup(self, key: object) -> Any:
        return self._cache[key]

    def close(self) -> None:
        self._exits.close()
        self._cache.clear()
