"""Runs the baseline `powersgd`: PyTorch's DDP with its PowerSGD hook."""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from gradwire.training.strategies.ddp import DDPBaseline
from gradwire.training.strategies.registry import POWERSGD_RANK


class PowerSGDBaseline(DDPBaseline):
    """Runs steps in which each matrix of gradients is sent as two thin factors."""

    def _bucket_megabytes(self) -> float | None:
        # The hook starts collectives from callbacks. With several buckets, their order can differ
        # between the ranks on Gloo, which then hangs or aborts.
        return 2**20

    def _hook(self) -> tuple[Any, Any]:
        # By default it would send the first 1,000 steps uncompressed. 2 is the least it allows.
        state = PowerSGDState(self._group, POWERSGD_RANK, start_powerSGD_iter=2)
        return state, powerSGD_hook
