"""All-reduce with a chosen algorithm and wire type, on any backend."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.comm.algorithms.spec import FLAT, HIERARCHICAL, Algorithm
from gradwire.comm.algorithms.steps import cut, steps_of
from gradwire.comm.backends.library import divide_, wide_type
from gradwire.comm.base import Comm, Op, check_op
from gradwire.comm.run_steps import run_steps
from gradwire.comm.tensors import flat_view, packed, unpack
from gradwire.comm.two_level import TwoLevel


@dataclass(frozen=True)
class Reducer:
    comm: Comm
    algorithm: Algorithm
    hosts: list[list[int]]
    # Gives the same backend over this rank's host. Only the `native/` pairs ask for it.
    inside: Callable[[], Comm]
    wire: torch.dtype | None = None
    # The tensor's number among a step's, by which the servers of `ps` rotate.
    turn: int = 0

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        check_op(op)
        whole = packed(tensor)
        flat = flat_view(whole)
        if op != "avg":
            self._in_pieces(flat, op)
        elif self.wire:  # divided first, as the sum might not fit the wire's type
            self._in_pieces(divide_(flat, self.comm.size), "sum")
        else:
            wide = flat.to(wide_type(flat.dtype))
            self._in_pieces(wide, "sum")
            flat.copy_(divide_(wide, self.comm.size))
        unpack(tensor, whole)

    def _in_pieces(self, flat: Tensor, op: Op) -> None:
        pieces = 1 if self.algorithm.name == "ps" else self.algorithm.shards or 1
        for piece in flat.tensor_split(pieces) if pieces > 1 else [flat]:
            self._reduce(piece, op)

    def _reduce(self, flat: Tensor, op: Op) -> None:
        comm, name = self.comm, self.algorithm.name
        if name == "native":
            comm.all_reduce_as(flat, op, self.wire)
        elif name in FLAT:
            steps = steps_of(
                name, comm.rank, comm.size, len(flat), self.algorithm.shards, self.turn
            )
            with comm.on_the_wire(flat, self.wire) as carried:
                run_steps(comm, range(comm.size), steps, carried, op)
        elif name == HIERARCHICAL:
            halves = [[*range(*cut(comm.size, 2, half))] for half in (0, 1)]
            with comm.on_the_wire(flat, self.wire) as carried:
                TwoLevel(comm, [*filter(None, halves)], None, "ps").all_reduce(carried, op)
        else:
            inner, _, between = name.partition("/")
            inside = self.inside() if inner == "native" else None
            TwoLevel(comm, self.hosts, inside, between).all_reduce(flat, op, self.wire)
