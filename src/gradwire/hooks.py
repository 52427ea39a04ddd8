"""Provides a DDP communication hook that sends gradients in 8 or 4 bits, on any backend.

    ddp.register_comm_hook(QuantizedState(process_group=None, bits=8), quantized_hook)

It is lossy: a step gets the mean gradient only up to rounding, which later steps make up for.
"""

from gradwire.training.quantized_hook import QuantizedState, quantized_hook

__all__ = ["QuantizedState", "quantized_hook"]
