"""What a function sees of the rank that it runs on, whoever started it."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch.distributed import Store

from gradwire.comm.base import Group
from gradwire.launch.pool import Launch
from gradwire.system.cores import usable_cores

T = TypeVar("T")


class Rank:
    def __init__(
        self,
        launch: Launch,
        index: int,
        local_index: int,
        threads: int,
        store: Store,
        beat: Callable[[], None],
    ) -> None:
        """`beat` tells the coordinator that a long call is making progress."""
        device = torch.device("cpu")
        if launch.device == "cuda":
            device = torch.device("cuda", local_index)
            torch.cuda.set_device(device)
        torch.set_num_threads(threads)
        self.group = Group(index, launch.ranks, store, launch.timeout, device)
        self.beat = beat
        self._kept: dict[object, Any] = {}
        self._exits = ExitStack()

    def keep(self, key: object, make: Callable[[], T]) -> T:
        """Makes something once and holds it between calls. It is closed with the rank."""
        if key not in self._kept:
            made = self._kept[key] = make()
            if close := getattr(made, "close", None):
                self._exits.callback(close)
        kept: T = self._kept[key]
        return kept

    def close(self) -> None:
        self._exits.close()
        self._kept.clear()


def describe_rank(rank: Rank) -> dict[str, Any]:
    device = rank.group.device
    return {
        "rank": rank.group.rank,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "affinity": usable_cores(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }
