"""Runs an all-reduce with a chosen algorithm and wire dtype, on any backend."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.comm.algorithms.spec import FLAT, HIERARCHICAL, Algorithm
from gradwire.comm.algorithms.steps import cut, steps_of
from gradwire.comm.backends.library import divide_, wide_type
from gradwire.comm.base import Comm, Op, check_op
from gradwire.comm.run_steps import run_steps
from gradwire.comm.tensors import as_contiguous, copy_back, flat_view
from gradwire.comm.two_level import TwoLevelAllReduce


@dataclass(frozen=True)
class Reducer:
    """All-reduces tensors with one algorithm, and sends them as the dtype `wire` if that is set."""

    comm: Comm
    algorithm: Algorithm
    hosts: list[list[int]]
    # Returns the same backend over the ranks of this host. Only the `native/` pairs call it.
    host_comm: Callable[[], Comm]
    wire: torch.dtype | None = None
    # The tensor's index within a training step, by which the servers of `ps` rotate.
    tensor_index: int = 0

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        check_op(op)
        whole = as_contiguous(tensor)
        flat = flat_view(whole)
        if op != "avg":
            self._reduce_in_pieces(flat, op)
        elif self.wire:  # divide first, since the sum might overflow the wire dtype
            self._reduce_in_pieces(divide_(flat, self.comm.size), "sum")
        else:
            wide = flat.to(wide_type(flat.dtype))
            self._reduce_in_pieces(wide, "sum")
            flat.copy_(divide_(wide, self.comm.size))
        copy_back(tensor, whole)

    def _reduce_in_pieces(self, flat: Tensor, op: Op) -> None:
        """Reduces `flat` one shard after another. For `ps`, the shards are servers instead."""
        pieces = 1 if self.algorithm.name == "ps" else self.algorithm.shards or 1
        for piece in flat.tensor_split(pieces) if pieces > 1 else [flat]:
            self._reduce(piece, op)

    def _reduce(self, flat: Tensor, op: Op) -> None:
        comm, name, shards = self.comm, self.algorithm.name, self.algorithm.shards
        if name == "native":
            comm.all_reduce_as(flat, op, self.wire)
        elif name in FLAT:
            steps = steps_of(name, comm.rank, comm.size, len(flat), shards, self.tensor_index)
            with comm.on_the_wire(flat, self.wire) as cast:
                run_steps(comm, range(comm.size), steps, cast, op)
        elif name == HIERARCHICAL:
            halves = [[*range(*cut(comm.size, 2, half))] for half in (0, 1)]
            with comm.on_the_wire(flat, self.wire) as cast:
                TwoLevelAllReduce(comm, [*filter(None, halves)], None, "ps").all_reduce(cast, op)
        else:
            inner, _, between = name.partition("/")
            host_comm = self.host_comm() if inner == "native" else None
            TwoLevelAllReduce(comm, self.hosts, host_comm, between).all_reduce(flat, op, self.wire)
