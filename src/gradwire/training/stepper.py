"""One training step of a replica, whatever keeps it in step with the others."""

from typing import Any

import torch
from torch import Tensor

from gradwire.tracing.recorder import StepRecorder
from gradwire.training.replica import BatchIterator, Replica
from gradwire.training.tensors import clip_own


class Stepper:
    """As it stands, nothing does. A subclass puts its own module or optimizer in place."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.batch_iterator, self.steps = replica, BatchIterator(replica.batches), 0
        self.module: torch.nn.Module = replica.module
        self.optimizer: Any = replica.optimizer
        self.recorder = StepRecorder()

    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def clip(self, max_norm: float) -> None:
        clip_own(self.replica.optimizer, max_norm)

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Those that this rank holds."""
        return [*self.optimizer.state.values()]

    def step(self) -> Tensor:
        replica, phase = self.replica, self.recorder.phase
        with phase("data"):
            batch = self.batch_iterator.take()
        with phase("compute"):
            self.optimizer.zero_grad()
            self.backward(loss := replica.loss(self.module, batch))
        with phase("optimizer"):
            if replica.max_grad_norm is not None:
                self.clip(replica.max_grad_norm)
            self.optimizer.step()
            if replica.scheduler:
                replica.scheduler.step()
        self.steps += 1
        return loss.detach()

    def exchange(self) -> None:
        """A step's communication and nothing else. It changes no weight."""

    def close(self) -> None:
        """Lets go of any connections."""
