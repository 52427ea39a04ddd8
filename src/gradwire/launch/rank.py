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
from gradwire.launch.pool import Launch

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
        launch: Launch,
        group: Group,
        local_index: int,
        threads: int,
        beat: Callable[[], None],
        emulated_host: int | None = None,
    ) -> None:
        """`beat` tells the coordinator that a long call is making progress."""
        self.group = dataclasses.replace(group, device=_device(launch.device, local_index))
        torch.set_num_threads(threads)
        self.beat, self.emulated_host = beat, emulated_host
        self._kept: dict[object, Any] = {}
        self._exits = ExitStack()

    @property
    def hosts(self) -> list[list[int]]:
        """The ranks of each host. The first use is a collective call."""
        return self.keep("hosts", lambda: find_hosts(self.group.within("hosts")))

    @property
    def engine_problem(self) -> str | None:
        """The first use is a collective call."""
        return self.keep("engine", lambda: engine_problem(self.group.within("engine")))

    def keep(self, key: object, make: Callable[[], T]) -> T:
        """Makes something once and holds it between calls. It is closed with the rank."""
        if key not in self._kept:
            made = self._kept[key] = make()
            if close := getattr(made, "close", None):
                self._exits.callback(close)
        kept: T = self._kept[key]
        return kept

    def kept(self, key: object) -> Any:
        return self._kept[key]

    def close(self) -> None:
        self._exits.close()
        self._kept.clear()
