"""Carries `dist.send` and `dist.recv` on the engine.

As on Gloo, a message is only bytes, it may be shorter than the tensor that receives it, and it does
not wait for the collectives that were called before it.
"""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from gradwire._core import ReceiveOptions
from gradwire.backend.untraced import untraced
from gradwire.backend.work import PythonWork
from gradwire.comm.backends.core_messages import Transfer
from gradwire.comm.backends.engine import TYPES, Engine
from gradwire.comm.backends.hierarchical import HierarchicalComm
from gradwire.comm.backends.library import as_bytes
from gradwire.comm.timeouts import timed_out
from gradwire.errors import GradwireError, MismatchError, RankError, UsageError

OPERATORS = ("send", "recv_", "recv_any_source_")

# The user's tags are moved up by this much, above those of the engine's own messages.
_FIRST_TAG = 2**32
_BYTE = TYPES[torch.uint8]
_FROM_ONE_RANK = ReceiveOptions(True, False)
# A receive from any rank may be met in shared memory or over TCP, and no one call can sleep on
# both. So it polls: at first without a pause, and later at most this far apart.
_POLL_WITHOUT_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5e-4, 5e-3


class Messages:
    """Starts one group's sends and receives. `fail` ends the group when one of them has failed."""

    def __init__(self, comm: Engine | HierarchicalComm, fail: Callable[[RankError], None]) -> None:
        self._comm, self.fail, self.timeout = comm, fail, comm.timeout
        # The rank whose message the latest receive from any rank took.
        self.last_served = -1

    def _route(self, peer: int) -> tuple[Any, int]:
        comm = self._comm
        return comm.comm_for(peer) if isinstance(comm, HierarchicalComm) else (comm, peer)

    def can_carry(self, tensors: list[Tensor]) -> bool:
        """Returns whether the engine takes the call. If not, Gloo runs it or says what is wrong."""
        if isinstance(self._comm, HierarchicalComm) and self._comm.uses_gloo:
            return False
        return len(tensors) == 1 and tensors[0].is_cpu and tensors[0].layout is torch.strided

    def start(self, operator: str, arguments: dict[str, Any]) -> "MessageWork":
        """Starts one of the `OPERATORS`, which the engine `can_carry`."""
        comm, (tensor,), tag = self._comm, arguments["tensors"], arguments["tag"]
        kind = "send" if operator == "send" else "receive"
        # The first rank that has a message waiting is served, so the last one served comes last.
        ranks = [(self.last_served + 1 + index) % comm.size for index in range(comm.size)]
        others = [rank for rank in ranks if rank != comm.rank]
        peer = arguments.get("dst", arguments.get("src"))
        if not tensor.is_contiguous():
            raise UsageError(f"a tensor to {kind} has to be contiguous; call contiguous() on it")
        if tag < 0:
            raise UsageError(f"tag {tag} is negative; use 0 or more")
        if not others or peer not in (None, *others):
            raise UsageError(
                f"rank {comm.rank} of {comm.size} cannot {kind} here; name another rank"
            )
        options = ReceiveOptions(True, True) if peer is None else _FROM_ONE_RANK
        data, transfers = as_bytes(tensor), {}
        for rank in others if peer is None else [peer]:
            owner, number = self._route(rank)
            transfers[rank] = owner.post(kind, data, _BYTE, number, _FIRST_TAG + tag, options)
            if peer is None and transfers[rank].request.matched:
                self.last_served = rank
        return MessageWork(self, tensor, transfers)


class MessageWork(PythonWork):
    """Tracks a send or a receive. One from any rank has a transfer for each until it is matched."""

    def __init__(self, messages: Messages, tensor: Tensor, transfers: dict[int, Transfer]) -> None:
        super().__init__()
        self._messages, self._tensor, self._transfers = messages, tensor, transfers
        self._error: Exception | None = None

    def _peer(self) -> int | None:
        """Returns the rank at the other end, or None if that is not known yet."""
        if len(self._transfers) == 1:
            return next(iter(self._transfers))
        return next((rank for rank, each in self._transfers.items() if each.request.matched), None)

    def _wait_for_peer(self, seconds: float) -> int:
        """Returns the rank at the other end, once a message of one has matched this receive."""
        start = time.monotonic()
        while (peer := self._peer()) is None:
            if (waited := time.monotonic() - start) > seconds:
                raise timed_out("recv", seconds, "a message from any rank")
            if waited < _POLL_WITHOUT_PAUSE_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 10, _LONGEST_PAUSE_SECONDS))
            self._poll()
        return peer

    def _poll(self) -> None:
        """Moves what can be moved without blocking, and raises if the group has ended."""
        for owner in {each.owner for each in self._transfers.values()}:
            owner.core.poll()

    @untraced
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._messages.timeout
        try:
            self._transfers[self._wait_for_peer(seconds)].wait(seconds)
        except (RankError, MismatchError) as error:
            self._error = error
            self._messages.fail(error if isinstance(error, RankError) else RankError(str(error)))
            raise
        for each in self._transfers.values():
            each.release()
        return True

    @untraced
    def is_completed(self) -> bool:
        peer = self._peer()
        try:
            if peer is not None and self._transfers[peer].request.done:
                return self.wait()  # a message that did not fit is done too, and raises here
            self._poll()
        except GradwireError as error:
            self._error = error
        return self._error is not None

    @untraced
    def is_success(self) -> bool:
        return self._error is None

    @untraced
    def exception(self) -> BaseException | None:
        return self._error

    @untraced
    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    @untraced
    def _source_rank(self) -> int:
        peer = self._peer()
        return -1 if peer is None else peer

    source_rank = _source_rank
