"""Gives every strategy of a timed training run the same batches, and counts them."""

import dataclasses
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from gradwire.training.replica import BatchIterator

_SEEDS = 2**31


def batch_size(batch: object) -> int:
    """Returns the first dimension of the batch's first tensor or array, or 0 if it holds none."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return len(batch) if batch.ndim else 0
    parts: Iterable[object] = ()
    if isinstance(batch, Mapping):
        parts = batch.values()
    elif isinstance(batch, list | tuple):
        parts = batch
    elif dataclasses.is_dataclass(batch):
        parts = (getattr(batch, field.name, None) for field in dataclasses.fields(batch))
    return next(filter(None, map(batch_size, parts)), 0)


def seed_generators(for_torch: int, for_python: int, for_numpy: int) -> None:
    """Seeds the global random generators that the user's code may draw from."""
    # Not `torch.manual_seed`, which records a traceback and is too slow to call for every step.
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)


class RepeatableBatchIterator(BatchIterator):
    """Yields the same nth batch, whatever else has drawn random numbers meanwhile.

    Several strategies take turns in one process, and some take more steps than others to warm up.
    So the global generators are seeded anew for each batch, from its position.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        """Draws the seeds. Call it right after the user's creator, whose seeding they follow."""
        super().__init__(batches)
        self._seeds = (
            int(torch.randint(_SEEDS, (), device="cpu")),
            random.randrange(_SEEDS),
            int(np.random.randint(_SEEDS)),
        )
        self._seeded = False
        # How many batches have been taken, and how many samples they had.
        self.position = self.samples_taken = 0

    def seed(self) -> None:
        """Seeds the generators for the next batch. Doing so beforehand keeps it out of the step."""
        seed_generators(*(seed + self.position for seed in self._seeds))
        self._seeded = True

    def take(self) -> Any:
        if not self._seeded:
            self.seed()
        batch = super().take()
        self.position += 1
        self._seeded = False
        # Now, because the user's loss may take the batch apart.
        self.samples_taken += batch_size(batch)
        return batch
