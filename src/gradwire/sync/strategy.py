"""What all strategies share: following the backward pass, and sending each bucket once it is full.

A round sends every bucket, in one order on all ranks. Those that a rank's backward pass did not
fill go at its end, with zeros for the gradients that are missing.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.errors import MismatchError, UsageError
from gradwire.sync.links import Links, without_autograd


def weakly(method: Callable[[int], None], index: int) -> Callable[[Any], None]:
    """A hook that does not keep its strategy alive, and so ends with it."""
    reference = weakref.WeakMethod(method)

    def hook(_: object) -> None:
        if (alive := reference()) is not None:
            alive(index)

    return hook


class Strategy(ABC):
    def __init__(
        self, links: Links, optimizer: Optimizer, named: dict[str, Tensor], buckets: list[set[int]]
    ) -> None:
        """`named` has the trainable parameters, and `buckets` the numbers of those in each."""
        self.links, self.optimizer = links, optimizer
        self.names, self.parameters = [*named], [*named.values()]
        self.enabled, self.steps = True, 0
        self._buckets = buckets
        # The parameters whose gradients have come in this round, if one is open.
        self._ready: set[int] | None = None
        self._sent = 0
        self._reduced = False
        # Whether each gradient was made, and then the step count and its complement.
        self._flags = bytearray(len(named) + 2)
        self._flag_tensor = torch.frombuffer(self._flags, dtype=torch.uint8)
        self.hooks = [
            parameter.register_post_accumulate_grad_hook(weakly(self._on_gradient, index))
            for index, parameter in enumerate(self.parameters)
        ]

    @abstractmethod
    def _local_gradient(self, index: int) -> Tensor | None:
        """What this rank has to contribute."""

    @abstractmethod
    def _prepare(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        """Returns the job that reduces the bucket."""

    @abstractmethod
    def _conclude(self, made: list[bool]) -> None:
        """Sets each `.grad`, given whether any rank made it."""

    @abstractmethod
    def update(self, closure: Callable[[], Any] | None) -> Any:
        """The optimizer's step."""

    @abstractmethod
    def clip(self, max_norm: float) -> Tensor: ...

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def held_state(self) -> dict[Tensor, Any]:
        """What this rank keeps of the optimizer's state."""
        return self.optimizer.state

    def warm_up(self) -> None:
        self.complete()

    def consolidate(self) -> None:  # noqa: B027
        """Makes the optimizer's own state whole."""

    def _on_gradient(self, index: int) -> None:
        if not self.enabled:
            self._reduced = False
            return
        if self._ready is None:
            self._ready = set()
            self.links.announce("backward")
            torch.autograd.Variable._execution_engine.queue_callback(self.close_round)
        if index in self._ready and any(index in each for each in self._buckets[: self._sent]):
            raise UsageError(
                f"the gradient of {self.names[index]} grew after it had been sent; checkpoint with "
                "use_reentrant=False, and after a failed backward() call optimizer.zero_grad()"
            )
        self._ready.add(index)
        while self._sent < len(self._buckets) and self._is_due(self._sent, self._ready):
            self._send_next()

    def _is_due(self, bucket: int, ready: set[int]) -> bool:
        return self._buckets[bucket] <= ready

    def _send_next(self) -> None:
        bucket, gradients = self._sent, {}
        for index in self._buckets[bucket]:
            gradients[index] = gradient = self._local_gradient(index)
            self._flags[index] = gradient is not None
            if gradient is not None and gradient.layout != torch.strided:
                raise UsageError(
                    f"{self.names[index]} has a sparse gradient; make its layer with sparse=False, "
                    "or use DistributedDataParallel"
                )
        self._sent += 1
        job = without_autograd(partial(self._prepare, bucket, gradients))
        self.links.start(f"bucket({bucket})", job)
        if self.links.overlaps and any(map(self._has_other_hooks, gradients)):
            self.links.finish()

    def _has_other_hooks(self, index: int) -> bool:
        """Such as a second wrapper's, which would read the gradient while it is being summed."""
        return len(self.parameters[index]._post_accumulate_grad_hooks or ()) > 1

    def close_round(self) -> None:
        """Ends the round that is open, if one is."""
        if self._ready is None:
            return
        try:
            while self._sent < len(self._buckets):
                self._send_next()
            # The largest of a count and of its complement add up to 255 only if all counts agree.
            self._flags[-2:] = self.steps % 256, 255 - self.steps % 256
            made = self._flag_tensor.to(self.links.comm.device)
            self.links.start("backward", partial(self.links.comm.all_reduce, made, "max"))
            self.links.finish()
        finally:
            self._ready, self._sent = None, 0
        *found, most, complement = self._flags if made is self._flag_tensor else made.tolist()
        if most + complement != 255:
            raise MismatchError(
                "the ranks are in different steps; make as many backward passes outside no_sync() "
                "on every rank"
            )
        self._conclude([*map(bool, found)])
        self._reduced = True

    def complete(self) -> None:
        """The others have had their round even if this rank's backward pass met no parameter."""
        if not self._reduced and self._ready is None:
            self._ready = set()
            self.links.announce("backward")
        self.close_round()

    def expect_round(self) -> None:
        self.close_round()
        self._reduced = False


def laid_out_like(flat: Tensor, parameter: Tensor) -> Tensor:
    """`flat` with the parameter's shape, and its order in memory, such as channels last."""
    return flat.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def groups_of(optimizer: Optimizer) -> dict[Tensor, int]:
    """The optimizer's parameters, each with the number of its group."""
    return {p: n for n, group in enumerate(optimizer.param_groups) for p in group["params"]}


def clip_own(optimizer: Optimizer, max_norm: float) -> Tensor:
    """The gradients of a module's other parameters pile up, as its `zero_grad` leaves them."""
    return torch.nn.utils.clip_grad_norm_([*groups_of(optimizer)], max_norm)


def by_type(parameters: Sequence[Tensor]) -> dict[torch.dtype, dict[int, int]]:
    """The elements of each parameter, by its number. A bucket holds one type."""
    found: dict[torch.dtype, dict[int, int]] = {}
    for index, parameter in enumerate(parameters):
        found.setdefault(parameter.dtype, {})[index] = parameter.numel()
    return found


def wire_for(wire: str | None, dtype: torch.dtype) -> torch.dtype | None:
    return getattr(torch, wire) if wire and dtype.itemsize > 2 else None
