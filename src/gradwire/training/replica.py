"""Defines `Replica`, and the iterator over its batches that a checkpoint can save and restore."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from gradwire.errors import UsageError

_END = object()


@dataclass
class Replica:
    """Holds what one device trains with: its module, optimizer, batches and loss function.

    `batches` is started again when it ends. `loss(module, batch)` returns a scalar. `scheduler` is
    stepped after every step, and `max_grad_norm` clips the mean gradient.
    """

    module: nn.Module
    optimizer: Optimizer
    batches: Iterable[Any]
    loss: Callable[[Any, Any], Tensor]
    scheduler: LRScheduler | None = None
    max_grad_norm: float | None = None


def random_state() -> dict[str, Any]:
    """Returns the state of torch's, Python's and NumPy's global random generators."""
    numpy: Any = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
    }
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])


class BatchIterator:
    """Yields batches epoch after epoch. It restores a position by replaying that epoch."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._taken = 0
        self._at_start: dict[str, Any] | None = None

    def _samplers(self) -> list[Any]:
        """Returns the loader and its samplers, each once. Missing ones appear as None."""
        batcher = getattr(self._batches, "batch_sampler", None)
        found = [self._batches, getattr(self._batches, "sampler", None), batcher]
        return [*{id(each): each for each in [*found, getattr(batcher, "sampler", None)]}.values()]

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in self._samplers())
        return [each for each in found if isinstance(each, torch.Generator)]

    def _random_states(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators()]
        return {"random": random_state(), "generators": own}

    def _start_epoch(self) -> Iterator[Any]:
        """Starts iterating anew, and records the random state that decides the order."""
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
        self._taken = 0
        self._at_start = self._random_states()
        self._iterator = iter(self._batches)
        return self._iterator

    def take(self) -> Any:
        """Returns the next batch, and starts a new epoch if the last one has ended."""
        batch = _END
        if self._iterator is not None:
            batch = next(self._iterator, _END)
            self._epoch += batch is _END
        if batch is _END and (batch := next(self._start_epoch(), _END)) is _END:
            raise UsageError(
                "the replica's batches are empty or used up; give an iterable that can be started "
                "again, such as a DataLoader or a list"
            )
        self._taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position: the epoch, the batches taken, and the random state at its start."""
        start = self._at_start or self._random_states()
        return {"epoch": self._epoch, "taken": self._taken, "at_start": start}

    def check_can_load(self, position: dict[str, Any]) -> None:
        """Raises a UsageError if the batches are an iterator that is already past `position`."""
        if isinstance(self._batches, Iterator) and self._taken > position["taken"]:
            raise UsageError("an iterator cannot go back; restore into a new DistributedSGD")

    def load_state_dict(self, position: dict[str, Any]) -> None:
        """Moves to a saved position. This draws random numbers, so restore their state later."""
        passed = self._taken if isinstance(self._batches, Iterator) else 0
        self._epoch, self._taken, self._iterator, self._at_start = position["epoch"], 0, None, None
        if isinstance(self._batches, DataLoader) and self._batches.persistent_workers:
            # Only the first epoch draws a seed for the workers, and the replay must do the same.
            self._batches._iterator = None
            if self._epoch:
                iter(self._batches)
        if start := position["at_start"]:
            set_random_state(start["random"])
            for generator, state in zip(self._generators(), start["generators"], strict=False):
                generator.set_state(state)
        if position["taken"]:
            skipped = sum(1 for _ in islice(self._start_epoch(), position["taken"] - passed))
            self._taken = passed + skipped


def check_device(replica: Replica, device: torch.device) -> None:
    """Refuses a module that was left on the CPU where a GPU was asked for."""
    trainable = [each for each in replica.module.parameters() if each.requires_grad]
    if device.type != "cpu" and any(each.is_cpu for each in trainable):
        raise UsageError(
            f"the replica's module is on the CPU, although this rank has {device}; call "
            "module.cuda() before making the optimizer, and move the batches too"
        )
