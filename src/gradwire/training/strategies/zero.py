"""Runs the baseline `zero`: PyTorch's DDP with its ZeroRedundancyOptimizer."""

from typing import Any

from torch.distributed.optim import ZeroRedundancyOptimizer

from gradwire.training.strategies.ddp import DDPBaseline


class ZeroBaseline(DDPBaseline):
    """Runs steps in which each rank updates some tensors, and broadcasts them to the others."""

    def _make_optimizer(self) -> Any:
        original = self.replica.optimizer
        groups = [{**group} for group in original.param_groups]
        return ZeroRedundancyOptimizer(groups, type(original), self._group)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [*self.optimizer.optim.state.values()]

    def _start_recording(self) -> None:
        super()._start_recording()
        self.optimizer._sync_params = self.recorder.wrap("weights", self.optimizer._sync_params)

    def _communicate(self, buckets: list[Any]) -> None:
        super()._communicate(buckets)
        self.optimizer._sync_params()
