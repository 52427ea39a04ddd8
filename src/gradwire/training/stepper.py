"""Runs the training step of one replica, and records the time of each phase."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradwire.tracing.recorder import StepRecorder
from gradwire.training.replica import BatchIterator, Replica
from gradwire.training.tensors import clip_grads


class Stepper:
    """Runs training steps without synchronising the ranks.

    A subclass synchronises them, by replacing `module` or `optimizer` with a wrapper.
    """

    # The micro-batches in a step.
    accumulate = 1

    def __init__(self, replica: Replica) -> None:
        self.replica, self.batch_iterator, self.steps = replica, BatchIterator(replica.batches), 0
        self.module: torch.nn.Module = replica.module
        self.optimizer: Any = replica.optimizer
        self.recorder = StepRecorder()

    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def no_sync(self) -> AbstractContextManager[None]:
        """Returns the context for all but the last micro-batch of a step."""
        return nullcontext()

    def weights(self) -> Iterator[Tensor]:
        """Yields the weights that must be the same on all ranks. All of them must call it."""
        return self.replica.module.parameters()

    def clip(self, max_norm: float) -> None:
        clip_grads(self.replica.optimizer, max_norm)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Returns the per-parameter optimizer states that this rank holds."""
        return [*self.optimizer.state.values()]

    def step(self) -> Tensor:
        """Trains on the next batches, and returns this rank's loss on the last."""
        replica, phase = self.replica, self.recorder.phase
        for index in range(self.accumulate):
            with phase("data"):
                batch = self.batch_iterator.take()
            is_last = index == self.accumulate - 1
            with phase("compute"), nullcontext() if is_last else self.no_sync():
                if not index:
                    self.optimizer.zero_grad()
                loss = replica.loss(self.module, batch)
                self.backward(loss / self.accumulate if self.accumulate > 1 else loss)
        with phase("optimizer"):
            if replica.max_grad_norm is not None:
                self.clip(replica.max_grad_norm)
            self.optimizer.step()
            if replica.scheduler:
                replica.scheduler.step()
        self.steps += 1
        return loss.detach()

    def exchange(self) -> None:
        """Runs a step's communication without its computation. It changes no weight."""

    def close(self) -> None:
        """Closes any connections."""
