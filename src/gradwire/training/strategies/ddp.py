"""Runs the baseline `ddp`: PyTorch's own DistributedDataParallel."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import gradwire.backend  # noqa: F401
from gradwire.tracing.recorder import StepRecorder
from gradwire.tracing.trace import Collective
from gradwire.training.buckets import assign_buckets
from gradwire.training.ddp_hooks import state_and_hook
from gradwire.training.plan import Plan
from gradwire.training.quantized_hook import QuantizedState, quantized_hook
from gradwire.training.replica import BatchIterator, Replica
from gradwire.training.stepper import Stepper


def _has_unused_parameters(stepper: Stepper, group: Any) -> bool:
    """Returns whether a trial backward pass misses a parameter on any rank.

    BERT's pooler is a common example.
    """
    module = stepper.module
    torch.autograd.backward(stepper.replica.loss(module, stepper.batch_iterator.take()))
    trainable = [each for each in module.parameters() if each.requires_grad]
    missed = trainable[0].new_tensor(sum(each.grad is None for each in trainable))
    module.zero_grad()
    dist.all_reduce(missed, group=group)
    return bool(missed)


def mark_time(recorder: StepRecorder, device: torch.device) -> Callable[[], float]:
    """Returns a function that waits for the device, and gives the time it reached this point.

    A GPU runs kernels long after their launch, so the host's clock would be too early.
    """
    if device.type != "cuda":
        now = recorder.now()
        return lambda: now
    marked, idle = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    marked.record()

    def when() -> float:
        idle.record()
        idle.synchronize()
        return recorder.now() - float(marked.elapsed_time(idle)) / 1e3

    return when


class DDPBaseline(Stepper):
    """Runs steps under DistributedDataParallel, and records how long they wait for its buckets.

    `as_views` is DDP's `gradient_as_bucket_view`. The plan gives the bucket size, and the wire type
    of a hook. Creating one takes a trial backward pass and two steps.
    """

    def __init__(
        self,
        replica: Replica,
        batch_iterator: BatchIterator,
        group: Any,
        as_views: bool,
        plan: Plan,
    ) -> None:
        super().__init__(replica)
        self.batch_iterator = batch_iterator
        self._group, self._bucket_bytes, self._wire = group, plan.bucket_bytes, plan.wire_dtype
        # With unused parameters DDP fails unless it looks for them, and looking makes it slower.
        self.finds_unused = _has_unused_parameters(self, group)
        self.module = DistributedDataParallel(
            replica.module,
            process_group=group,
            gradient_as_bucket_view=as_views,
            find_unused_parameters=self.finds_unused,
            bucket_cap_mb=self._bucket_megabytes(),
        )
        state, hook = self._hook()
        self.has_hook = hook is not None
        if hook:
            self.module.register_comm_hook(state, hook)
        self.optimizer = self._make_optimizer()
        self._is_recording = False
        for _ in range(2):  # DDP rebuilds its buckets in the second step
            self.step()

    def _bucket_megabytes(self) -> float | None:
        return self._bucket_bytes and self._bucket_bytes / 2**20

    def _hook(self) -> tuple[Any, Any]:
        """Returns the state and the communication hook for the wire type, or two Nones."""
        state, hook = state_and_hook(self._wire, self._group) if self._wire else (None, None)
        return state, self._quantized if hook is quantized_hook else hook

    def _quantized(
        self, state: QuantizedState, bucket: dist.GradBucket
    ) -> torch.futures.Future[Tensor]:
        """Runs `quantized_hook`, which waits for earlier buckets inside the call."""
        with self.recorder.collective("bucket"):
            return quantized_hook(state, bucket)

    def no_sync(self) -> AbstractContextManager[None]:
        ddp: Any = self.module
        return ddp.no_sync()  # type: ignore[no-any-return]

    def _make_optimizer(self) -> Any:
        return self.replica.optimizer

    def _start_recording(self) -> None:
        """Adds the hooks that a trace needs. The timed steps come earlier, and so have none."""
        self._is_recording = True
        for parameter in filter(lambda each: each.requires_grad, self.module.parameters()):
            parameter.register_post_accumulate_grad_hook(self._record_gradient_time)
        # Our backend reduces inside the call. A hook may make its calls on other threads.
        if type(self._group) is not dist.ProcessGroup and not self.has_hook:
            self._group.allreduce = self.recorder.wrap("bucket", self._group.allreduce)

    def _communicate(self, buckets: list[Tensor]) -> None:
        """Makes one step's collective calls."""
        for work in [dist.all_reduce(b, group=self._group, async_op=True) for b in buckets]:
            work.wait()

    def exchange(self) -> None:
        if self.has_hook:  # only a backward pass can run it
            return
        sizes = [each.nbytes for each in self.module.parameters() if each.requires_grad]
        like = next(self.module.parameters())
        buckets = [
            like.new_zeros(sum(sizes[index] for index in bucket) // like.itemsize)
            for bucket in assign_buckets(sizes, self._bucket_bytes)
        ]
        with self.recorder.collective("exchange"):
            self._communicate(buckets)
        if trace := self.recorder.trace:  # the wrapped calls inside would count twice
            del trace.collectives[:-1]

    def _record_gradient_time(self, parameter: Tensor) -> None:
        self._last_gradient = mark_time(self.recorder, parameter.device)

    def backward(self, loss: Tensor) -> None:
        trace = self.recorder.trace
        if trace and not self._is_recording:
            self._start_recording()
        super().backward(loss)
        # What follows the last gradient is DDP's wait for its buckets.
        if trace and self.module.require_backward_grad_sync:
            start = max([self._last_gradient(), *(call.end for call in trace.collectives)])
            trace.collectives.append(Collective("the last buckets", start, self.recorder.now()))
