"""What all strategies share: following the backward pass, and sending each bucket once it is full.

A round sends every bucket, in one order on all ranks. Those that a rank's backward pass did not
fill go at its end, with zeros for the gradients that are missing. A pass that raises ends its
round in the same way, so the ranks stay in step and `.grad` is the mean of what they had.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from gradwire.sync.consistency import Gradients
from gradwire.sync.ddp import DDPDetector
from gradwire.sync.links import Links, without_autograd
from gradwire.sync.placeholder import Placeholder

WRAP_AGAIN = "do that before wrapping, or make a new optimizer and wrap that"


@_disable_dynamo  # autograd calls hooks from inside a compiled training step, too
def _call_if_alive(method: weakref.WeakMethod[Any], index: int, event: object) -> None:
    if (alive := method()) is not None:
        alive(index, event)


def weakly(method: Callable[[int, Any], None], index: int) -> Callable[[Any], None]:
    """Returns a hook that does not keep its strategy alive, and so ends with it."""
    return partial(_call_if_alive, weakref.WeakMethod(method), index)


def _kind_of(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class _Round:
    """The progress of one averaging of all gradients."""

    def __init__(self, buckets: list[set[int]]) -> None:
        self.arrived: set[int] = set()
        self.missing = [*map(len, buckets)]
        self.sent = 0
        self.announced = False
        # Why this rank's gradients cannot be averaged. All ranks raise it at the round's end.
        self.refusal: str | None = None
        self.end_of_backward: object = None


class Strategy(ABC):
    def __init__(
        self, links: Links, optimizer: Optimizer, named: dict[str, Tensor], buckets: list[set[int]]
    ) -> None:
        """`named` has the trainable parameters, and `buckets` the numbers of those in each."""
        self.links, self.optimizer = links, optimizer
        self.names, self.parameters = [*named], [*named.values()]
        self.enabled = True
        self._kinds = [*map(_kind_of, self.parameters)]
        self._buckets = buckets
        self._buckets_of: list[list[int]] = [[] for _ in named]
        for bucket, indices in enumerate(buckets):
            for index in indices:
                self._buckets_of[index].append(bucket)
        self._round: _Round | None = None
        self._reduced = False
        self._late_error: BaseException | None = None
        # Whether each gradient was made, and then whether there is a refusal.
        self._flags = bytearray(len(named) + 1)
        self._flag_tensor = torch.frombuffer(self._flags, dtype=torch.uint8)
        self._ddp = DDPDetector(self.parameters)
        self.hooks = [self._ddp.hook] + [
            parameter.register_post_accumulate_grad_hook(weakly(self._on_gradient, index))
            for index, parameter in enumerate(self.parameters)
        ]

    @abstractmethod
    def _local_gradient(self, index: int) -> Tensor | None:
        """Returns what this rank has to contribute."""

    @abstractmethod
    def _prepare(self, bucket: int, gradients: dict[int, Tensor | None]) -> Callable[[], None]:
        """Returns the job that reduces the bucket."""

    @abstractmethod
    def _conclude(self, made: list[bool]) -> None:
        """Sets each `.grad`, given whether any rank made it."""

    @abstractmethod
    def gradients(self) -> Gradients:
        """Describes the averaged gradients, for comparing between the ranks."""

    @abstractmethod
    def update(self, closure: Callable[[], Any] | None, check: Callable[[], None]) -> Any:
        """Runs the optimizer's step. `check` averages and checks the gradients, just before."""

    @abstractmethod
    def clip(self, max_norm: float) -> Tensor: ...

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def held_state(self) -> dict[Tensor, Any]:
        """Returns what this rank keeps of the optimizer's state."""
        return self.optimizer.state

    def warm_up(self) -> None:
        self.complete()

    def consolidate(self) -> None:  # noqa: B027
        """Makes the optimizer's own state whole."""

    def _on_local_gradient(self, index: int) -> None:  # noqa: B027
        """Called when a gradient has grown inside `no_sync`."""

    def follow_parameters(self) -> str | None:
        """Adapts to parameters that have moved. Returns why no step can be taken, if none can."""
        if [*map(_kind_of, self.parameters)] == self._kinds:
            return None
        return next(filter(None, map(self._changed_kind, range(len(self.parameters)))))

    def _changed_kind(self, index: int) -> str | None:
        before, now = self._kinds[index], _kind_of(self.parameters[index])
        if now == before:
            return None
        was, new = (f"{[*shape]} x {dtype} on {device}" for shape, dtype, device in (before, now))
        return (
            f"{self.names[index]} has changed its type or shape, from {was} to {new}; {WRAP_AGAIN}"
        )

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if not self.enabled:
            self._reduced = False
            self._on_local_gradient(index)
            return
        if (round_ := self._round) is None:
            round_ = self._open_round()
            # DDP reads and writes the gradients until its own callback is over.
            self._after_backward(round_, self._after_ddp if self._ddp else self.close_round)
        elif round_.end_of_backward is None:
            self._refuse("backward() failed part-way; call optimizer.zero_grad() after that")
            self._after_backward(round_, self.close_round)
        if index not in round_.arrived:
            round_.arrived.add(index)
            for bucket in self._buckets_of[index]:
                round_.missing[bucket] -= 1
        elif self._buckets_of[index][0] < round_.sent:
            self._refuse(
                f"the gradient of {self.names[index]} grew after it had been sent; "
                "checkpoint with use_reentrant=False"
            )
        # As with DDP, the user's own hooks get this rank's gradient, and they may run after ours.
        if self._is_due(round_) and not self._has_other_hooks(index) and not self._ddp:
            try:
                while self._is_due(round_):
                    self._send_next(round_)
            except BaseException:
                self._abandon_round()
                raise

    def _open_round(self) -> _Round:
        self._raise_late_error()
        self._round = round_ = _Round(self._buckets)
        if self.links.overlaps:  # the hosts can then agree while the first bucket is filling
            self._announce(round_)
        return round_

    def _announce(self, round_: _Round) -> None:
        round_.announced = True
        self.links.announce("backward()")

    def _after_backward(self, round_: _Round, then: Callable[[], None]) -> None:
        """Has autograd call `then`. If the pass raises, it drops the callback without a call."""
        callback = partial(then)
        round_.end_of_backward = weakref.ref(callback, self._on_failed_backward)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _after_ddp(self) -> None:
        if self._round:
            self._after_backward(self._round, self.close_round)

    def _on_failed_backward(self, _: object) -> None:
        """Ends the round before the user's `except` block can touch the gradients."""
        if self._round is None:
            return
        self._round.end_of_backward = None
        # A GPU's backward pass has a thread of its own, which rarely outlasts the caller's wait.
        foreign = isinstance(threading.current_thread(), threading._DummyThread)
        if foreign and self.links.comm.device.type != "cpu":
            return
        try:
            self.close_round()
        except BaseException as error:  # Python would only print it here
            self._late_error = error

    def _raise_late_error(self) -> None:
        error, self._late_error = self._late_error, None
        if error:
            raise error

    def _refuse(self, reason: str) -> None:
        assert self._round is not None
        self._round.refusal = self._round.refusal or reason

    def _is_due(self, round_: _Round) -> bool:
        return round_.sent < len(self._buckets) and not round_.missing[round_.sent]

    def _usable_gradient(self, index: int) -> Tensor | None:
        gradient, name = self._local_gradient(index), self.names[index]
        if gradient is None:
            return None
        if gradient.layout != torch.strided:
            self._refuse(
                f"{name} has a sparse gradient; make its layer with sparse=False, "
                "or use DistributedDataParallel"
            )
        elif type(gradient) is Placeholder:
            self._refuse(
                f"the .grad of {name} is a placeholder of the strategy ps, and not its own; keep "
                "no .grad for later, and delete an earlier wrapper of the module and its schedulers"
            )
        elif _kind_of(gradient) != self._kinds[index]:
            self._refuse(
                self._changed_kind(index)
                or f"the .grad of {name} differs from it in type or shape; convert it back"
            )
        else:
            return gradient
        self.parameters[index].grad = None
        return None

    def _send_next(self, round_: _Round) -> None:
        if not round_.announced:
            self._announce(round_)
        bucket, gradients = round_.sent, {}
        for index in self._buckets[bucket]:
            gradients[index] = gradient = self._usable_gradient(index)
            self._flags[index] = gradient is not None
        round_.sent += 1
        job = without_autograd(partial(self._prepare, bucket, gradients))
        self.links.start(f"bucket({bucket})", job)
        if self.links.overlaps and any(map(self._has_other_hooks, gradients)):
            self.links.finish()

    def _has_other_hooks(self, index: int) -> bool:
        """Such as a second wrapper's, which would read the gradient while it is being summed."""
        return len(self.parameters[index]._post_accumulate_grad_hooks or ()) > 1

    @_disable_dynamo
    def close_round(self) -> None:
        """Ends the round that is open, if one is."""
        self._raise_late_error()
        if (round_ := self._round) is None:
            return
        round_.end_of_backward = None
        links = self.links
        try:
            while round_.sent < len(self._buckets):
                self._send_next(round_)
            self._flags[-1] = round_.refusal is not None
            made = self._flag_tensor.to(links.comm.device)
            links.start("backward", partial(links.comm.all_reduce, made, "max"))
            links.finish()
            *found, refused = self._flags if made is self._flag_tensor else made.tolist()
            if refused:
                links.raise_first(round_.refusal)
        except BaseException:
            self._abandon_round()
            raise
        self._round = None
        self._conclude([*map(bool, found)])
        self._reduced = True

    def _abandon_round(self) -> None:
        """Drops the gradients, of which some are averaged and some are not."""
        if self._round:
            self._round.end_of_backward = None
        self._round, self._reduced = None, False
        for parameter in self.parameters:
            parameter.grad = None

    def complete(self) -> None:
        """The others have had their round even if this rank's backward pass met no parameter."""
        if not self._reduced and self._round is None:
            self._open_round()
        self.close_round()

    def expect_round(self) -> None:
        self.close_round()
        self._reduced = False
