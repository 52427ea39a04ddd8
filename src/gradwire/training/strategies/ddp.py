"""torch's own DistributedDataParallel, alone or with ZeroRedundancyOptimizer, as rivals."""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import gradwire.backend  # noqa: F401
from gradwire.tracing.recorder import Span, StepRecorder
from gradwire.training.buckets import assign_buckets
from gradwire.training.replica import BatchIterator, Replica
from gradwire.training.stepper import Stepper


def _leaves_some_unused(stepper: Stepper, group: Any) -> bool:
    """Whether a trial backward pass misses a parameter on any rank, as BERT's pooler often is."""
    module = stepper.module
    torch.autograd.backward(stepper.replica.loss(module, stepper.batch_iterator.take()))
    trainable = [each for each in module.parameters() if each.requires_grad]
    missed = trainable[0].new_tensor(sum(each.grad is None for each in trainable))
    module.zero_grad()
    dist.all_reduce(missed, group=group)
    return bool(missed)


class DDPBaseline(Stepper):
    def __init__(
        self,
        replica: Replica,
        batch_iterator: BatchIterator,
        group: Any,
        zero: bool,
        as_views: bool,
        bucket_bytes: int | None,
    ) -> None:
        super().__init__(replica)
        self.batch_iterator = batch_iterator
        self._group, self._local, self._bucket_bytes = group, replica.optimizer, bucket_bytes
        # DDP fails without the option, and is slower with it.
        self.finds_unused = _leaves_some_unused(self, group)
        self.module = DistributedDataParallel(
            replica.module,
            process_group=group,
            gradient_as_bucket_view=as_views,
            find_unused_parameters=self.finds_unused,
            bucket_cap_mb=bucket_bytes and bucket_bytes / 2**20,
        )
        if zero:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            groups = [{**each} for each in replica.optimizer.param_groups]
            self.optimizer = ZeroRedundancyOptimizer(groups, type(replica.optimizer), group)
            self._local = self.optimizer.optim
        self._watching = False
        for _ in range(2):  # it rebuilds its buckets in the second
            self.step()

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [*self._local.state.values()]

    def _watch(self) -> None:
        """Only once a recorder is asked for, so that the timed steps are stock."""
        self._watching, timed = True, self.recorder.timed
        for parameter in filter(lambda each: each.requires_grad, self.module.parameters()):
            parameter.register_post_accumulate_grad_hook(self._mark)
        if type(self._group) is not dist.ProcessGroup:  # ours, which reduces inside the call
            self._group.allreduce = timed("blocked", "bucket", self._group.allreduce)
        if self._local is not self.optimizer:
            self.optimizer._sync_params = timed("blocked", "weights", self.optimizer._sync_params)

    def exchange(self) -> None:
        sizes = [each.nbytes for each in self.module.parameters() if each.requires_grad]
        like = next(self.module.parameters())
        buckets = [
            like.new_zeros(sum(sizes[index] for index in bucket) // like.itemsize)
            for bucket in assign_buckets(sizes, self._bucket_bytes)
        ]
        whole = StepRecorder()  # or the calls that are watched would count twice
        whole.start()
        whole.synchronize = self.recorder.synchronize
        with whole.span("blocked"):
            for work in [dist.all_reduce(b, group=self._group, async_op=True) for b in buckets]:
                work.wait()
            if self._local is not self.optimizer:
                self.optimizer._sync_params()
        self.recorder.spans = whole.spans

    def _mark(self, _: Tensor) -> None:
        self._last_gradient = time.perf_counter()

    def backward(self, loss: Tensor) -> None:
        spans = self.recorder.spans
        if spans is not None and not self._watching:
            self._watch()
        super().backward(loss)
        if spans is not None:  # what follows the last gradient is DDP's wait for its buckets
            self.recorder.synchronize()
            start = max(self._last_gradient, *(span.end for span in spans))
            spans.append(Span("blocked", "the last buckets", start, time.perf_counter()))
