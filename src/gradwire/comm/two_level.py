"""All-reduce in two levels, so that a byte crosses a link once per host and not once per rank.

The tensor is cut into segments. For each, a host sums onto one of its ranks, those ranks reduce
among themselves, and each passes the sum on to its host. Ranks take that part in turn, so hosts
may differ in size and a fast link is fed by all of a host's cores.

Several segments are under way at once, so the links stay busy during the work inside the hosts.
Every rank follows the same timetable and waits only for what was posted earlier in it, so there
is no deadlock, and no need for a thread.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import servers, steps_of
from gradwire.comm.base import Comm, Op
from gradwire.comm.group import host_of
from gradwire.comm.run_steps import run_steps, stepping

# A segment holds this much for each host, which is about one message.
_MESSAGE_BYTES = 512 * 1024
# How many new segments start while one step's messages travel.
_SLACK = 3


@dataclass(frozen=True)
class TwoLevel:
    comm: Comm
    hosts: list[list[int]]
    # This host's ranks, for their own collectives. Without it they use messages, as `ps`.
    inside: Comm | None
    between: str

    def all_reduce(self, flat: Tensor, op: Op, wire: torch.dtype | None = None) -> None:
        """`wire` is the type between hosts only."""
        length = _MESSAGE_BYTES * len(self.hosts) // (wire or flat.dtype).itemsize
        segments = range(0, len(flat), length)
        span = len(steps_of(self.between, 0, len(self.hosts), 0)) * _SLACK
        lives: dict[int, Iterator[None]] = {}
        for tick in range(len(segments) + span):
            if tick < len(segments):
                segment = flat[segments[tick] : segments[tick] + length]
                lives[tick] = self._life(segment, op, wire, tick, lane=tick % (span + 1))
            for born in range(tick - span, tick + 1, _SLACK):
                if born in lives:
                    next(lives[born], None)
            lives.pop(tick - span, None)

    def _life(
        self, segment: Tensor, op: Op, wire: torch.dtype | None, turn: int, lane: int
    ) -> Iterator[None]:
        comm = self.comm
        place = host_of(self.hosts, comm.rank)
        host = self.hosts[place]
        root = turn % len(host)
        gather, spread = servers(host.index(comm.rank), len(host), len(segment), 1, root)
        if self.inside:
            self.inside.all_reduce(segment, op)
        else:
            run_steps(comm, host, [gather], segment, op)

        steps = steps_of(self.between, place, len(self.hosts), len(segment))
        if comm.rank == host[root]:
            envoys = [other[turn % len(other)] for other in self.hosts]
            with comm.on_the_wire(segment, wire, lane) as carried:
                yield from stepping(comm, envoys, steps, carried, op, lane)
        else:
            yield from (None for _ in steps)

        if self.inside:
            self.inside.broadcast(segment, root)
        else:
            run_steps(comm, host, [spread], segment, op)
