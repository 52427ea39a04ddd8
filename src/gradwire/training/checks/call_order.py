"""Checks that all ranks are making the same call on their DistributedOptimizer."""

import json
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradwire.comm.base import Comm
from gradwire.errors import MismatchError, UsageError

_MAX_VALUES = 8
# The call's name, the steps taken so far, and numbers that the caller wants compared.
_HEADER = struct.Struct(f"56sq{_MAX_VALUES}q")


class OutOfSyncError(UsageError, MismatchError):
    """Reports that the ranks are in different calls or steps, because their loops differ."""


def out_of_sync_message(one: str, other: str) -> str:
    """Returns the text of an `OutOfSyncError`, given what two ranks are doing."""
    return (
        f"the ranks are in different steps: {one}, but {other}; give every rank the same number "
        "of batches, and on every rank call step() as often, and backward() as often outside "
        "no_sync(). A rank that has no batch may call zero_grad() and then step()"
    )


class CallChecker:
    """Opens every collective call with one header of a fixed size, which all ranks compare.

    Whatever the ranks are doing, their headers pair up. Without one, a bucket of one rank could
    meet the weights of another, which Gloo answers by ending the process and NCCL by hanging.
    """

    def __init__(self, comm: Comm, name_of: Callable[[int], int]) -> None:
        """Takes a communicator for CPU tensors."""
        self._comm, self._name_of = comm, name_of
        # The steps that this rank has finished, and the name of its latest call.
        self.steps, self.last = 0, "DistributedOptimizer()"
        self._own, self._all = bytearray(_HEADER.size), bytearray(_HEADER.size * comm.size)
        with torch.inference_mode(False):
            self._own_tensor = torch.frombuffer(self._own, dtype=torch.uint8)
            self._all_tensor = torch.frombuffer(self._all, dtype=torch.uint8)

    def exchange(self, call: str, steps: int, values: Sequence[int]) -> bytes | None:
        """Sends this rank's header. Returns all ranks' headers, or None if they are the same."""
        self.last, padding = call, (0,) * (_MAX_VALUES - len(values))
        _HEADER.pack_into(self._own, 0, call.encode(), steps, *values, *padding)
        self._comm.all_gather(self._all_tensor, self._own_tensor)
        return None if self._all == self._own * self._comm.size else bytes(self._all)

    def values_in(self, headers: bytes | None) -> list[list[int]] | None:
        """Returns each rank's values, or raises if the ranks are in different calls or steps."""
        if headers is None:
            return None
        rows = [*_HEADER.iter_unpack(headers)]
        places = [(call.rstrip(b"\0").decode(), steps) for call, steps, *_ in rows]
        for rank, place in enumerate(places):
            if place != places[0]:
                first, other = self.describe(0, *places[0]), self.describe(rank, *place)
                raise OutOfSyncError(out_of_sync_message(first, other))
        return [values for _, _, *values in rows]

    def describe(self, rank: int, call: str, steps: int) -> str:
        return f"rank {self._name_of(rank)} has called {call} in step {steps + 1}"

    def gather_json(self, value: object) -> list[Any]:
        """Returns every rank's `value`. It is slow, and is for explaining what went wrong."""
        data = json.dumps(value).encode()
        longest = torch.tensor([len(data)], device=self._comm.device)
        self._comm.all_reduce(longest, "max")
        width = int(longest)
        rows = self._gather(bytearray(data.ljust(width)))
        return [json.loads(rows[start : start + width]) for start in range(0, len(rows), width)]

    def _gather(self, own: bytearray) -> bytes:
        """Returns the bytes of all ranks, joined. Each rank must give the same number."""
        share = torch.frombuffer(own, dtype=torch.uint8)
        whole = share.new_empty(len(own) * self._comm.size)
        self._comm.all_gather(whole, share)
        return whole.numpy().tobytes()
