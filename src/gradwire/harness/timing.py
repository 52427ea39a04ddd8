"""Holds the one timing loop, which runs on every rank for every benchmark."""

import dataclasses
import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch

from gradwire.comm.base import Comm
from gradwire.comm.connect import connect
from gradwire.launch.local.emulation import INTERFACE
from gradwire.launch.rank import Rank
from gradwire.system.network import bytes_sent

# A function and its argument. A closure around the two would add to a short call's time.
Call = tuple[Callable[[Any], object], Any]


class Operation(ABC):
    """Runs one case on one rank. A benchmark's subclass supplies its inputs, calls and check."""

    # Says in words how the bytes travel, for `Measurement.path`.
    path: str
    # Whether the garbage collector's pauses belong to what is timed. If not, it is turned off.
    collects_garbage = False

    @abstractmethod
    def calls(self) -> list[Call]:
        """Returns the calls that one sample times, in order."""

    def prepare(self, sample: int) -> None:  # noqa: B027
        """Rewrites the inputs, if there are any."""

    def validate(self, sample: int) -> str | None:
        """Describes what is wrong with the outputs, or returns None."""
        return None


class Idle(Operation):
    """Does nothing, on a rank that has no part in a case but must join its barriers."""

    path = ""

    def calls(self) -> list[Call]:
        return []


class RankSamples(msgspec.Struct):
    """Holds one rank's samples. Each is the time of all of an operation's calls together."""

    seconds: list[float]
    fault: str | None
    path: str
    # The bytes that an emulated host's link sent meanwhile. Only the host's first rank counts them.
    link_bytes: int = 0
    # These are for training steps only.
    losses: list[float] = []
    ddp_options: list[str] = []
    batch_sizes: list[int] = []
    # How many batches the case has taken so far, including the untimed ones.
    batches_taken: int = 0


def get_comm(rank: Rank, backend: str, variant: int = 0, among: Sequence[int] = ()) -> Comm:
    """Returns a cached communicator of all ranks, or of the ranks in `among`.

    The calling rank must be one of them.
    """
    members = [*among] if 0 < len(among) < rank.group.size else []
    name = f"{backend}.{variant}.{members}"

    def make() -> Comm:
        group = rank.group.with_prefix(name)
        return connect(backend, group.subset(members) if members else group, variant)

    return rank.cached(name, make)


def synchronize(rank: Rank) -> None:
    """Waits until the rank's GPU is idle, if it has one."""
    if rank.group.device.type == "cuda":
        torch.cuda.synchronize(rank.group.device)


def _emulated_link_bytes(rank: Rank) -> int:
    """Returns the bytes that an emulated host's link has sent, on its first rank, or else 0."""
    is_first = rank.emulated_host is not None and any(h[0] == rank.group.rank for h in rank.hosts)
    return bytes_sent(INTERFACE) if is_first else 0


def common_barrier(rank: Rank) -> Callable[[], None]:
    """Returns the cheap barrier that aligns the ranks, which is the same for every backend.

    It is the gradwire backend's if that can run, and otherwise Gloo's.
    """
    group = rank.group.with_prefix("align")
    group = dataclasses.replace(group, device=torch.device("cpu"))
    backend = "gloo" if rank.engine_problem else "gradwire"
    return rank.cached("align", lambda: connect(backend, group)).barrier


def time_operation(rank: Rank, operation: Operation, first: int, count: int) -> RankSamples:
    """Takes `count` samples, numbered from `first`. All ranks must call it together.

    After a wrong result the rank goes on, so that the ranks stay in step.
    """
    barrier = common_barrier(rank)
    on_gpu = rank.group.device.type == "cuda"
    calls, clock = operation.calls(), time.perf_counter_ns
    timed = RankSamples([], None, operation.path)
    sent = _emulated_link_bytes(rank)
    for sample in range(first, first + count):
        operation.prepare(sample)
        synchronize(rank)
        pauses_collector = gc.isenabled() and not operation.collects_garbage
        if pauses_collector:
            gc.disable()
        try:
            barrier()
            barrier()  # a rank that slept through the first would otherwise start late
            start = clock()
            for function, argument in calls:
                function(argument)
            if on_gpu:
                synchronize(rank)
            end = clock()
        finally:
            if pauses_collector:
                gc.enable()
        barrier()  # a rank that is done must not take memory or a core from one that is not
        timed.seconds.append(max(end - start, 1) / 1e9)
        timed.fault = timed.fault or operation.validate(sample)
        rank.heartbeat()
    timed.link_bytes = _emulated_link_bytes(rank) - sent
    return timed
