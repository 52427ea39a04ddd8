"""The limit inside a host: every rank reads and rewrites its bytes once, all at the same time."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradwire.comm.backends import core_missing


def _invert_in_torch(tensor: Tensor) -> None:
    """Unlike the core's kernels, this uses all of a rank's threads."""
    tensor.view(torch.uint8).bitwise_not_()


def limit_kernels() -> list[Callable[[Tensor], None]]:
    """Ways to invert a tensor's bits. Which is fastest depends on the machine and the size."""
    if core_missing():
        return [_invert_in_torch]
    from gradwire._core import REWRITE_KERNELS, rewrite

    def native(kernel: int) -> Callable[[Tensor], None]:
        return lambda tensor: rewrite(kernel, tensor.data_ptr(), tensor.nbytes)

    return [*map(native, range(REWRITE_KERNELS)), _invert_in_torch]
