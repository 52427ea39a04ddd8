"""All-reduces in two levels, so that a byte crosses a link once per host and not once per rank.

The tensor is cut into segments. For each, a host sums onto one of its ranks, the leader. The
leaders reduce among themselves, and each passes the sum on to its host. Ranks lead in turn, so
hosts may differ in size and all of a host's cores help to fill a fast link.

Several segments are under way at once, so the links stay busy during the work inside the hosts.
Every rank follows the same schedule and waits only for what was posted earlier in it, so there is
no deadlock, and no need for a thread.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.comm.algorithms.steps import parameter_server, steps_of
from gradwire.comm.base import Comm, Op
from gradwire.comm.group import host_of
from gradwire.comm.run_steps import iterate_steps, run_steps

# A segment holds this much for each host, which is about one message.
_MESSAGE_BYTES = 512 * 1024
# How many new segments start while one step's messages travel.
_SEGMENTS_PER_STEP = 3


@dataclass(frozen=True)
class TwoLevelAllReduce:
    """Reduces inside each host, then between hosts, and then broadcasts inside each host."""

    comm: Comm
    hosts: list[list[int]]
    # Runs the collectives inside this host. If it is None, the ranks use messages, as in `ps`.
    host_comm: Comm | None
    # The name of the algorithm between hosts.
    between: str

    def all_reduce(self, flat: Tensor, op: Op, wire: torch.dtype | None = None) -> None:
        """Reduces `flat` in place. It travels as the dtype `wire` between hosts only."""
        length = _MESSAGE_BYTES * len(self.hosts) // (wire or flat.dtype).itemsize
        segments = range(0, len(flat), length)
        depth = len(steps_of(self.between, 0, len(self.hosts), 0)) * _SEGMENTS_PER_STEP
        in_flight: dict[int, Iterator[None]] = {}
        for tick in range(len(segments) + depth):
            if tick < len(segments):
                segment = flat[segments[tick] : segments[tick] + length]
                in_flight[tick] = self._reduce_segment(segment, op, wire, tick, tick % (depth + 1))
            for index in range(tick - depth, tick + 1, _SEGMENTS_PER_STEP):
                if index in in_flight:
                    next(in_flight[index], None)
            in_flight.pop(tick - depth, None)

    def _reduce_segment(
        self, segment: Tensor, op: Op, wire: torch.dtype | None, index: int, slot: int
    ) -> Iterator[None]:
        """Reduces the segment numbered `index`, and yields once in each step between hosts."""
        comm = self.comm
        host_index = host_of(self.hosts, comm.rank)
        host = self.hosts[host_index]
        root = index % len(host)
        gather, spread = parameter_server(host.index(comm.rank), len(host), len(segment), 1, root)
        if self.host_comm:
            self.host_comm.all_reduce(segment, op)
        else:
            run_steps(comm, host, [gather], segment, op)

        steps = steps_of(self.between, host_index, len(self.hosts), len(segment))
        if comm.rank == host[root]:
            leaders = [other[index % len(other)] for other in self.hosts]
            with comm.on_the_wire(segment, wire, slot) as cast:
                yield from iterate_steps(comm, leaders, steps, cast, op, slot)
        else:
            yield from (None for _ in steps)

        if self.host_comm:
            self.host_comm.broadcast(segment, root)
        else:
            run_steps(comm, host, [spread], segment, op)
