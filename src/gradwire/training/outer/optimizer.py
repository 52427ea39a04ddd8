"""Holds the shared weights of `diloco`, and updates them from the workers' own.

Once a period, the mean of (shared weights - own weights) is the gradient of an SGD step with
Nesterov momentum (arXiv 2311.08105). With overlap, each fragment has a turn of its own in the
period, and travels while training goes on (arXiv 2501.18512). A worker then keeps what it has
learnt meanwhile on top of the new shared weights, so every step counts exactly once.

Nothing is under way at the end of a period.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.quantization.buckets import spans_of
from gradwire.comm.wire import wire_bytes
from gradwire.errors import UsageError
from gradwire.training.averaging import Averager
from gradwire.training.comm_context import CommContext
from gradwire.training.outer.fragments import cut_into_fragments, fragment_count, split_like
from gradwire.training.plan import Plan


class OuterOptimizer:
    """Synchronises the workers every `plan.sync_every` steps. All ranks hold the same state."""

    def __init__(self, context: CommContext, named: dict[str, Tensor], plan: Plan) -> None:
        self._context, self._plan, self._parameters = context, plan, [*named.values()]
        self._shapes = {name: [*each.shape] for name, each in named.items()}
        count = fragment_count(plan.sync_every, plan.overlap_steps)
        self._fragments = cut_into_fragments([*self._shapes.values()], count)
        # The step of a period after which each fragment is back.
        self._arrivals = {
            (index + 1) * plan.sync_every // len(self._fragments): index
            for index in range(len(self._fragments))
        }
        lengths = [[v.numel() for v in each.views(self._parameters)] for each in self._fragments]
        spans = iter(spans_of([length for each in lengths for length in each]))
        self._averager = Averager(context, plan, [[next(spans) for _ in each] for each in lengths])
        self.feedback = self._averager.feedback
        dtypes = [each.dtype for each in self._parameters]
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
        zeros = functools.partial(torch.zeros, dtype=dtype, device=context.comm.device)
        self._shared, self._momentum = (zeros(sum(map(sum, lengths))) for _ in range(2))
        # The fragment that is under way, this worker's outer gradient of it, and the mean.
        self._under_way: int | None = None
        self._own, self._mean = (zeros(max(map(sum, lengths))) for _ in range(2))
        self.shared_weights = split_like(self._shared, self._parameters)

    def restart(self) -> None:
        """Makes the parameters the shared weights, and begins a period with no momentum."""
        self._context.finish()
        torch._foreach_copy_(self.shared_weights, [each.data for each in self._parameters])
        self._momentum.zero_()
        self._under_way, self._context.calls.steps = None, 0
        if self.feedback:
            self.feedback.load_state_dict(None)

    def after_inner_step(self) -> None:
        """Sends the fragment whose turn it is, and applies the one that is due back."""
        calls = self._context.calls
        step = calls.steps % self._plan.sync_every + 1
        if (leaving := self._arrivals.get(step + self._plan.overlap_steps)) is not None:
            self._send(leaving)
        if self._under_way is not None and self._arrivals.get(step) == self._under_way:
            self._context.finish()
            self._apply(self._under_way)
            self._under_way = None
        calls.steps += 1

    def _buffers(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a fragment's shared weights, own outer gradient and mean outer gradient."""
        shared = self._shared[self._fragments[index].elements]
        return shared, self._own[: len(shared)], self._mean[: len(shared)]

    def _start_averaging(self, index: int) -> None:
        context, mean = self._context, self._buffers(index)[2]
        nbytes = round(len(mean) * wire_bytes(self._plan.wire_dtype, mean.itemsize))
        context.start_compare("step(), to synchronise the workers")
        job = functools.partial(self._averager.start, index, mean)
        context.start(f"fragment({index})", job, ("allreduce", nbytes))

    def _send(self, index: int) -> None:
        shared, own, mean = self._buffers(index)
        weights = self._fragments[index].views(self._parameters)
        torch._foreach_copy_(split_like(own, weights), weights)
        mean.copy_(torch.sub(shared, own, out=own))
        self._under_way = index
        self._start_averaging(index)

    def _apply(self, index: int) -> None:
        """Takes the outer step of a fragment, and moves this worker's weights along with it."""
        plan, fragment = self._plan, self._fragments[index]
        shared, own, mean = self._buffers(index)
        weights, momentum = fragment.views(self._parameters), self._momentum[fragment.elements]
        if plan.overlap_steps:  # what is left of the weights is what they learnt meanwhile
            torch._foreach_sub_(weights, split_like(torch.sub(shared, own, out=own), weights))
        # No operation here both multiplies and adds. Processors that fuse the two round
        # differently from those that do not, and the ranks' shared weights would drift apart.
        momentum.mul_(plan.outer_momentum).add_(mean)
        shared.sub_(
            mean.add_(torch.mul(momentum, plan.outer_momentum, out=own)).mul_(plan.outer_lr)
        )
        update = torch._foreach_add_ if plan.overlap_steps else torch._foreach_copy_
        update(weights, split_like(shared, weights))
        # Autograd must still reject a graph that was built with the old weights.
        torch.autograd.graph.increment_version([self._parameters[i] for i, _, _ in fragment.rows])

    def exchange(self) -> None:
        """Runs a period's communication, and changes nothing that a later step uses."""
        self._context.finish()
        mean = self._mean.clone()
        with self.feedback.preserved() if self.feedback else contextlib.nullcontext():
            for index in range(len(self._fragments)):
                self._start_averaging(index)
                self._context.finish()
        self._mean.copy_(mean)

    def own_gradient(self) -> Tensor | None:
        """Returns this worker's part in the fragment that is under way, if one is."""
        return None if self._under_way is None else self._buffers(self._under_way)[1].clone()

    def _schedule(self) -> list[int]:
        return [self._plan.sync_every, self._plan.overlap_steps]

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that all ranks share. It waits for any fragment that is under way."""
        self._context.finish()
        index = self._under_way
        return {
            "shapes": self._shapes,
            "schedule": self._schedule(),
            "steps": self._context.calls.steps,
            "weights": self._shared,
            "momentum": self._momentum,
            "fragment": index,
            "mean_gradient": None if index is None else self._buffers(index)[2].clone(),
        }

    def check_fits(self, state: dict[str, Any]) -> None:
        """Raises a UsageError if the state is of other trainable parameters."""
        theirs = {name: [*shape] for name, shape in state["shapes"].items()}
        if [*theirs.values()] != [*self._shapes.values()]:
            raise UsageError(
                "diloco's saved state is of other trainable parameters; load it into the model "
                "that saved it, with the same parameters frozen"
            )

    def load_state_dict(self, state: dict[str, Any], own_gradient: Tensor | None) -> None:
        self._context.finish()
        self._context.calls.steps = state["steps"]
        self._shared.copy_(state["weights"])
        self._momentum.copy_(state["momentum"])
        # Under another schedule the fragment is sent anew, as the workers still hold what it had.
        self._under_way = state["fragment"] if [*state["schedule"]] == self._schedule() else None
        if self._under_way is not None:
            assert own_gradient is not None
            _, own, mean = self._buffers(self._under_way)
            own.copy_(own_gradient)
            mean.copy_(state["mean_gradient"])
