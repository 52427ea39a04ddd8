"""Implements the strategy `allreduce`: each rank gets the mean gradient and runs the optimizer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from gradwire.comm.base import Finish
from gradwire.comm.quantization.buckets import spans_of
from gradwire.training.averaging import Averager
from gradwire.training.buckets import assign_buckets
from gradwire.training.checks.checksums import versions
from gradwire.training.checks.replicas import Gradients
from gradwire.training.comm_context import CommContext
from gradwire.training.plan import Plan
from gradwire.training.strategies.base import Job, Round, Strategy
from gradwire.training.strategies.gradient_slot import GradientSlot
from gradwire.training.tensors import by_dtype, clip_grads, group_indices, match_layouts


class AllReduce(Strategy):
    """All-reduces each bucket as soon as the backward pass has filled it.

    The gradients are views of the buckets, which lie in the memory that the backend reduces
    fastest.
    """

    # How many ranks share the work of summing quantised gradients, or 0 for all.
    _owners = 0

    def __init__(
        self, context: CommContext, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        parameters, buckets = [*named.values()], []
        for dtype, counts in by_dtype(parameters).items():
            numbers, sizes = [*counts], [count * dtype.itemsize for count in counts.values()]
            buckets += [[numbers[i] for i in b] for b in assign_buckets(sizes, plan.bucket_bytes)]
        buckets.sort(key=min, reverse=True)
        spans = spans_of([each.numel() for each in parameters])
        in_buckets = [[spans[index] for index in bucket] for bucket in buckets]
        self._averager = Averager(context, plan, in_buckets, self._owners)
        self.wire, self.feedback = plan.wire_dtype, self._averager.feedback
        self._flats: list[Tensor] = []
        self._slots: dict[int, GradientSlot] = {}
        for bucket in buckets:
            lengths = [parameters[index].numel() for index in bucket]
            self._flats.append(context.comm.allocate(sum(lengths), parameters[bucket[0]].dtype))
            for index, part in zip(bucket, self._flats[-1].split(lengths), strict=True):
                self._slots[index] = GradientSlot(part, parameters[index])
        self._slot_at = {slot.address: index for index, slot in self._slots.items()}
        names = {parameter: name for name, parameter in named.items()}
        self._stepped = {
            names.get(parameter, f"the optimizer's parameter {number}"): parameter
            for number, parameter in enumerate(group_indices(optimizer))
        }
        self._strides = [each.stride() for each in parameters]
        self._averaged_versions = versions([])
        super().__init__(context, optimizer, named, [*map(set, buckets)])

    def _on_local_gradient(self, index: int) -> None:
        self._slots[index].accumulated = self.parameters[index].grad

    def _open_round(self) -> Round:
        for index, parameter in enumerate(self.parameters):
            # A gradient that the user took from another parameter would be overwritten in its slot.
            gradient = parameter.grad
            if gradient is None or gradient.layout != torch.strided:
                continue
            if type(gradient) is Tensor and self._slot_at.get(gradient.data_ptr(), index) != index:
                parameter.grad = gradient.clone()
        return super()._open_round()

    def _make_job(self, bucket: int, gradients: dict[int, Tensor | None]) -> Job:
        slots, in_backward = self._slots, bool(self._round and self._round.arrived)
        external = [slots[i] for i, each in gradients.items() if slots[i].fill(each, in_backward)]

        def job() -> Finish:
            finish_averaging = self._start_averaging(bucket)

            def finish() -> None:
                finish_averaging()
                for slot in external:
                    slot.copy_back()

            return finish

        return job

    def _start_averaging(self, bucket: int) -> Finish:
        """Starts replacing the contents of one bucket with their mean over the ranks."""
        return self._averager.start(bucket, self._flats[bucket])

    def _set_gradients(self, has_grad: list[bool]) -> None:
        for index, slot in self._slots.items():
            slot.publish(has_grad[index])
        self._averaged_versions = self._gradient_versions()

    def _gradient_versions(self) -> list[tuple[int, int] | None]:
        return versions([each.grad for each in self._stepped.values()])

    def _gradients_were_edited(self) -> bool:
        return not self._averaged_versions or self._gradient_versions() != self._averaged_versions

    def gradients(self) -> Gradients:
        whole = {name: each.grad for name, each in self._stepped.items()}
        return Gradients(whole, self._gradients_were_edited(), {})

    def adapt_to_parameters(self) -> str | None:
        strides = [each.stride() for each in self.parameters]
        if strides != self._strides:
            self._strides = strides
            match_layouts(self.optimizer)
            for each in self.parameters:
                if each.grad is not None and each.grad.layout == torch.strided:
                    each.grad = torch.empty_like(each).copy_(each.grad)
        return None

    def update(self, closure: Callable[[], Any] | None, check: Callable[[bool], None]) -> Any:
        if closure is None:
            check(True)
            return self.optimizer.step()

        def synchronised_closure() -> Any:
            self.reset_round()
            loss = closure()
            check(False)  # an optimizer such as SAM moves each rank's weights for its closure
            return self._mean_loss(loss)

        return self.optimizer.step(synchronised_closure)

    @_disable_dynamo
    def _mean_loss(self, loss: Any) -> Tensor | None:
        """Returns the mean of a closure's loss over the ranks.

        An optimizer such as L-BFGS makes decisions from the loss, and all ranks must decide alike.
        """
        if loss is None:
            return None
        context = self.context
        mean = torch.as_tensor(loss).detach().to(context.comm.device, copy=True)
        context.compare(f"step(), for a loss of {mean.numel()} x {mean.dtype}")
        context.run("loss", partial(context.comm.all_reduce, mean, "avg"))
        return mean

    def clip(self, max_norm: float) -> Tensor:
        edited = self._gradients_were_edited()
        norm = clip_grads(self.optimizer, max_norm)
        if not edited:  # scaling changes every element, so a sample of them would show it
            self._averaged_versions = self._gradient_versions()
        return norm
