"""Stands in for a strategy inside a worker of `diloco` that has a single rank."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwire.training.checks.replicas import Gradients
from gradwire.training.tensors import clip_grads


class Unsynchronised:
    """Steps the optimizer, without copying gradients into buckets that nobody would read."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.sync_enabled = optimizer, True
        self.hooks: list[Any] = []

    def update(self, closure: Callable[[], Any] | None, check: Callable[[bool], None]) -> Any:
        check(True)
        return self.optimizer.step() if closure is None else self.optimizer.step(closure)

    def gradients(self) -> Gradients:
        return Gradients({}, False, {})

    def clip(self, max_norm: float) -> Tensor:
        return clip_grads(self.optimizer, max_norm)

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def local_state(self) -> dict[Tensor, Any]:
        return self.optimizer.state

    def _do_nothing(self) -> None:
        """Returns at once, since there are no other ranks and no buckets."""

    adapt_to_parameters = finish_averaging = reset_round = warm_up = consolidate = _do_nothing
