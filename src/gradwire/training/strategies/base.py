"""Defines `Strategy`, which follows the backward pass and sends each bucket once it is full.

A round is one averaging of all gradients. It sends every bucket, in the same order on all ranks.
Buckets that a rank's backward pass did not fill are sent at its end, with zeros for the missing
gradients. A pass that raises ends its round in the same way, so the ranks stay synchronised and
`.grad` is the mean of what they had.
"""

import contextlib
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from gradwire.comm.base import Finish
from gradwire.comm.wire import wire_bytes
from gradwire.training.checks.double_ddp import DDPDetector
from gradwire.training.checks.replicas import Gradients
from gradwire.training.comm_context import CommContext, without_autograd
from gradwire.training.error_feedback import ErrorFeedback
from gradwire.training.parameters import WrappedParameters

_REMINDER_SECONDS = 10
_STILL_WAITING = (
    "backward() has raised an exception on this rank, which is held back until the other ranks "
    "have finished theirs; press Ctrl-C to see it now"
)


@_disable_dynamo  # autograd calls hooks from inside a compiled training step, too
def _call_if_alive(method: weakref.WeakMethod[Any], index: int, event: object) -> None:
    if (alive := method()) is not None:
        alive(index, event)


def weak_hook(method: Callable[[int, Any], None], index: int) -> Callable[[Any], None]:
    """Returns a hook that does not keep its strategy alive, and so ends with it."""
    return partial(_call_if_alive, weakref.WeakMethod(method), index)


# Starts reducing a bucket. It may return a function that completes the reduction.
Job = Callable[[], Finish | None]


class Round:
    """Tracks which gradients have arrived, and which buckets have been sent, in one round."""

    def __init__(self, buckets: list[set[int]]) -> None:
        self.arrived: set[int] = set()
        self.missing = [*map(len, buckets)]
        self.sent = 0
        self.compared = False
        # Why this rank's gradients cannot be averaged. All ranks raise it at the round's end.
        self.problem: str | None = None
        self.end_of_backward: object = None


class Strategy(ABC):
    """Hooks the parameters and runs the rounds. A subclass reduces buckets and updates weights."""

    # The collective that averages a bucket, by the name that reports use.
    reduction = "allreduce"
    # The wire type, and the rounding errors if that is quantised.
    wire: str | None = None
    feedback: ErrorFeedback | None = None

    def __init__(
        self,
        context: CommContext,
        optimizer: Optimizer,
        named: dict[str, Tensor],
        buckets: list[set[int]],
    ) -> None:
        """Hooks the trainable parameters in `named`. `buckets` lists each bucket's indices."""
        self.context, self.optimizer = context, optimizer
        self.names, self.parameters = [*named], [*named.values()]
        self.sync_enabled = True
        self._wrapped = WrappedParameters(named)
        self._buckets = buckets
        self._buckets_of: list[list[int]] = [[] for _ in named]
        for bucket, indices in enumerate(buckets):
            for index in indices:
                self._buckets_of[index].append(bucket)
        self._round: Round | None = None
        self._reduced = False
        self._deferred_error: BaseException | None = None
        # One flag for each parameter that has a gradient, and a last one for a problem.
        self._flags = bytearray(len(named) + 1)
        self._flag_tensor = torch.frombuffer(self._flags, dtype=torch.uint8)
        self._ddp = DDPDetector(self.parameters)
        self.hooks = [self._ddp.hook] + [
            parameter.register_post_accumulate_grad_hook(weak_hook(self._on_gradient, index))
            for index, parameter in enumerate(self.parameters)
        ]

    @staticmethod  # noqa: B027
    def check_supported(optimizer: Optimizer, named: dict[str, Tensor]) -> None:
        """Raises UsageError if this strategy cannot train these parameters with this optimizer."""

    @abstractmethod
    def _make_job(self, bucket: int, gradients: dict[int, Tensor | None]) -> Job:
        """Collects a bucket's gradients, and returns the job that reduces them."""

    @abstractmethod
    def _set_gradients(self, has_grad: list[bool]) -> None:
        """Sets each `.grad` at the end of a round, given whether any rank had that gradient."""

    @abstractmethod
    def gradients(self) -> Gradients:
        """Describes the averaged gradients, for comparing between the ranks."""

    @abstractmethod
    def update(self, closure: Callable[[], Any] | None, check: Callable[[bool], None]) -> Any:
        """Runs the optimizer's step.

        Just before, `check(with_weights)` averages the gradients and compares the replicas.
        """

    @abstractmethod
    def adapt_to_parameters(self) -> str | None:
        """Adapts to parameters that have moved. Returns why no step can be taken, if none can."""

    @abstractmethod
    def clip(self, max_norm: float) -> Tensor:
        """Clips the mean gradient, and returns its norm before clipping."""

    def zero_grad(self, set_to_none: bool) -> None:
        self.optimizer.zero_grad(set_to_none)

    def local_state(self) -> dict[Tensor, Any]:
        """Returns what this rank keeps of the optimizer's state."""
        return self.optimizer.state

    def warm_up(self) -> None:
        """Runs a step's communication once, without changing the weights or any later step."""
        with self.feedback.preserved() if self.feedback else contextlib.nullcontext():
            self.finish_averaging()

    def consolidate(self) -> None:  # noqa: B027
        """Gathers a sharded state into the wrapped optimizer. By default there is none."""

    def _local_gradient(self, index: int) -> Tensor | None:
        """Returns the gradient that this rank contributes to the mean."""
        return self.parameters[index].grad

    def _on_local_gradient(self, index: int) -> None:  # noqa: B027
        """Handles a gradient that was accumulated inside `no_sync`. By default it does nothing."""

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        """Counts a gradient that autograd has accumulated, and sends any buckets that are ready."""
        if not self.sync_enabled:
            self._reduced = False
            self._on_local_gradient(index)
            return
        if (round_ := self._round) is None:
            round_ = self._open_round()
            # DDP reads and writes the gradients until its own callback is over.
            self._after_backward(round_, self._after_ddp if self._ddp else self.close_round)
        elif round_.end_of_backward is None:
            self._reject(
                "an earlier backward() failed part-way; clear the gradients after that with "
                "optimizer.zero_grad(), and not with the module's"
            )
            self._after_backward(round_, self.close_round)
        if index not in round_.arrived:
            round_.arrived.add(index)
            for bucket in self._buckets_of[index]:
                round_.missing[bucket] -= 1
        elif self._buckets_of[index][0] < round_.sent:
            self._reject(
                f"the gradient of {self.names[index]} grew after it had been sent; "
                "checkpoint with use_reentrant=False"
            )
        if not self._is_bucket_ready(round_) or self._ddp:
            return
        if not self._has_other_hooks(index):
            self._send_ready_buckets()
            return

        # As with DDP, the user's own hooks get this rank's gradient, and they may run after ours.
        def after_all_hooks(*_: object) -> None:
            handle.remove()
            self._send_ready_buckets()

        handle = torch._C._current_autograd_node().register_hook(after_all_hooks)

    @_disable_dynamo
    def _send_ready_buckets(self) -> None:
        try:
            while self._round and self._is_bucket_ready(self._round):
                self._send_next(self._round)
        except BaseException:
            self._abandon_round()
            raise

    def _open_round(self) -> Round:
        self._raise_deferred_error()
        self._round = round_ = Round(self._buckets)
        if self.feedback:
            self.feedback.begin_round()
        if self.context.overlaps:  # the ranks then compare calls while the first bucket is filling
            self._start_compare(round_)
        return round_

    def _start_compare(self, round_: Round) -> None:
        round_.compared = True
        self.context.start_compare("backward()")

    def _after_backward(self, round_: Round, then: Callable[[], None]) -> None:
        """Has autograd call `then`. If the pass raises, it drops the callback without a call."""
        callback = partial(then)
        round_.end_of_backward = weakref.ref(callback, self._on_failed_backward)
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def _after_ddp(self) -> None:
        """Queues the end of the round behind DDP's own callback."""
        if self._round:
            self._after_backward(self._round, self.close_round)

    def _on_failed_backward(self, _: object) -> None:
        """Ends the round before the user's `except` block can touch the gradients."""
        if (round_ := self._round) is None:
            return
        round_.end_of_backward = None
        # A GPU's backward pass has a thread of its own, which sometimes gets here only once the
        # caller has gone on. The caller's `optimizer.zero_grad()` then ends the round.
        foreign = isinstance(threading.current_thread(), threading._DummyThread)
        if foreign and self.context.comm.device.type != "cpu":
            return
        reminder = threading.Timer(_REMINDER_SECONDS, warnings.warn, [_STILL_WAITING])
        try:
            reminder.start()
            self.close_round()
        except BaseException as error:  # Python would only print it here
            self._deferred_error = error
        finally:
            reminder.cancel()

    def _raise_deferred_error(self) -> None:
        """Raises the error, if any, that ending the round of a failed backward pass ran into."""
        error, self._deferred_error = self._deferred_error, None
        if error:
            raise error

    def _reject(self, reason: str) -> None:
        """Records why this round cannot be averaged. All ranks raise it at the round's end."""
        assert self._round is not None
        self._round.problem = self._round.problem or reason

    def _is_bucket_ready(self, round_: Round) -> bool:
        """Returns whether all gradients of the next bucket to send have arrived."""
        return round_.sent < len(self._buckets) and not round_.missing[round_.sent]

    def _usable_gradient(self, index: int) -> Tensor | None:
        """Returns this rank's gradient in its bucket's dtype, or None if absent or rejected."""
        if (gradient := self._local_gradient(index)) is None:
            return None
        if not isinstance(usable := self._wrapped.usable(index, gradient), str):
            return usable
        self._reject(usable)
        self.parameters[index].grad = None
        return None

    def _send_next(self, round_: Round) -> None:
        if not round_.compared:
            self._start_compare(round_)
        bucket, gradients = round_.sent, {}
        for index in self._buckets[bucket]:
            gradients[index] = gradient = self._usable_gradient(index)
            self._flags[index] = gradient is not None
        round_.sent += 1
        job = without_autograd(partial(self._make_job, bucket, gradients))
        tensors = [self.parameters[index] for index in gradients]
        nbytes = round(sum(map(Tensor.numel, tensors)) * wire_bytes(self.wire, tensors[0].itemsize))
        self.context.start(f"bucket({bucket})", job, (self.reduction, nbytes))
        is_under_way = self.context.overlaps or self.context.on_gpu
        if is_under_way and any(map(self._has_other_hooks, gradients)):
            self.context.finish()

    def _has_other_hooks(self, index: int) -> bool:
        """Returns whether a parameter has a post-accumulate hook besides this strategy's.

        Such a hook, for example a second wrapper's, would read the gradient while it is being
        summed.
        """
        return len(self.parameters[index]._post_accumulate_grad_hooks or ()) > 1

    @_disable_dynamo
    def close_round(self) -> None:
        """Sends the remaining buckets of the open round, if there is one, and sets each `.grad`."""
        self._raise_deferred_error()
        if (round_ := self._round) is None:
            return
        round_.end_of_backward = None
        context = self.context
        try:
            while round_.sent < len(self._buckets):
                self._send_next(round_)
            self._flags[-1] = round_.problem is not None
            context.start("backward", partial(context.control.all_reduce, self._flag_tensor, "max"))
            context.finish()
            *has_grad, has_problem = self._flags
            if has_problem:
                context.raise_if_any(round_.problem)
        except BaseException:
            self._abandon_round()
            raise
        self._round = None
        self._set_gradients([*map(bool, has_grad)])
        self._reduced = True

    def _abandon_round(self) -> None:
        """Drops the gradients, of which some are averaged and some are not."""
        if self._round:
            self._round.end_of_backward = None
        self._round, self._reduced = None, False
        for parameter in self.parameters:
            parameter.grad = None

    def _rehook_swapped(self) -> list[int]:
        return self._wrapped.rehook_swapped()

    def finish_averaging(self) -> None:
        """Makes sure that the gradients are averaged, and runs a round if none has run.

        The other ranks have run theirs even if this rank's backward pass reached no parameter.
        """
        swapped = self._rehook_swapped()
        if not self._reduced and self._round is None:
            self._open_round()
            for index in swapped:
                if (gradient := self.parameters[index].grad) is not None and gradient._version:
                    self._reject(
                        f"{self.names[index]} was swapped, so its .grad was edited before it was "
                        "averaged; call optimizer.zero_grad() after loading or converting"
                    )
        self.close_round()

    def reset_round(self) -> None:
        """Ends any open round, and marks the gradients as not yet averaged."""
        self.close_round()
        self._rehook_swapped()
        self._reduced = False
