"""Implements the `nccl` backend, which is torch.distributed's own for CUDA tensors.

NCCL ignores tags. Messages between two ranks match in the order in which they were posted.
"""

import atexit
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwire.comm.backends.c10d import TorchComm, Transfer
from gradwire.comm.base import Handle
from gradwire.comm.group import Group


def nccl_version() -> str:
    """Returns the version of the loaded library, which need not be that of torch's build."""
    nccl: Any = dist.ProcessGroupNCCL
    return ".".join(map(str, nccl.get_runtime_nccl_version()))


class Nccl(TorchComm):
    """Communicates through a ProcessGroupNCCL, on the group's device."""

    def __init__(self, group: Group) -> None:
        nccl: Any = dist.ProcessGroupNCCL

        def connect() -> Any:
            options = nccl.Options()
            options._timeout = timedelta(seconds=group.timeout)
            backend = nccl(group.store, group.rank, group.size, options)
            # As `device_id` does. Otherwise a lone send makes a new communicator for its pair.
            backend.bound_device_id = group.device
            backend.eager_connect_single_device(group.device)
            return backend

        torch.cuda.set_device(group.device)
        super().__init__(group, connect)
        # This also keeps it from the garbage collector, which would abort it.
        atexit.register(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        """Lets the queued collectives run, unless an uncaught exception is ending the program.

        torch aborts a communicator that is still open at exit, and the other ranks would lose this
        one's part of the last steps. NCCL's watchdog keeps the deadline.
        """
        if not self._forked and not hasattr(sys, "last_value"):
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        atexit.unregister(self._finish_at_exit)
        super().close()

    def message_timeout(self) -> timedelta:
        # Given a timeout, NCCL's wait polls with sleeps. Its watchdog keeps the deadline anyway.
        return timedelta(0)

    def path(self, dtype: torch.dtype) -> str:
        return f"NCCL {nccl_version()}{self._widening_note(dtype)}"

    def exchange(
        self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]], tag: int
    ) -> list[Handle]:
        """Starts the messages as one NCCL group. Posted singly, they would wait for each other."""
        if not sends and not receives:
            return []
        self._backend._start_coalescing()
        super().exchange(sends, receives, tag)
        return [Transfer(self, self._backend._end_coalescing(), "exchange")]

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1, device=self.device))
        torch.cuda.synchronize(self.device)
