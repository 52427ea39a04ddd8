"""Chooses the DDP communication hook for a wire type."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.training.quantized_hook import QuantizedState, quantized_hook


def _bfloat16_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Runs torch's hook under another name, since DDP refuses that one's unless it has NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def state_and_hook(wire: str, group: Any) -> tuple[Any, Any]:
    """Returns the arguments of `register_comm_hook` for a DDP module on the process `group`."""
    if wire in QUANTIZED_BITS:
        return QuantizedState(group, QUANTIZED_BITS[wire]), quantized_hook
    return group, default_hooks.fp16_compress_hook if wire == "float16" else _bfloat16_hook
