"""The one timing loop. It runs on every rank, for every benchmark."""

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

# A function and its argument: a closure around them would add to a short call's time.
Call = tuple[Callable[[Any], object], Any]


class Operation(ABC):
    """One case, on one rank. A benchmark supplies its inputs, its calls and its check."""

    # The way that the bytes take.
    path: str
    # Whether the garbage collector's pauses belong to what is timed. If not, it is turned off.
    collects_garbage = False

    @abstractmethod
    def calls(self) -> list[Call]:
        """What one sample times, in order."""

    def prepare(self, sample: int) -> None:  # noqa: B027
        """Rewrites the inputs, if there are any."""

    def validate(self, sample: int) -> str | None:
        """What is wrong with the outputs, if anything."""
        return None


class Idle(Operation):
    path = ""

    def calls(self) -> list[Call]:
        return []


class RankSamples(msgspec.Struct):
    """One rank's samples, each the time of all of a trial's calls."""

    seconds: list[float]
    fault: str | None
    path: str
    # What an emulated host's link sent meanwhile, from the first rank of each.
    link_bytes: int = 0
    # Of training steps.
    losses: list[float] = []
    ddp_options: list[str] = []
    batch_sizes: list[int] = []
    # How many batches the case has taken so far, the untimed ones too.
    batches_taken: int = 0


def get_comm(rank: Rank, backend: str, variant: int = 0, among: Sequence[int] = ()) -> Comm:
    """Of all ranks, or of those `among` which this one is."""
    members = [*among] if 0 < len(among) < rank.group.size else []
    name = f"{backend}.{variant}.{members}"

    def make() -> Comm:
        group = rank.group.with_prefix(name)
        return connect(backend, group.subset(members) if members else group, variant)

    return rank.cached(name, make)


def synchronize(rank: Rank) -> None:
    if rank.group.device.type == "cuda":
        torch.cuda.synchronize(rank.group.device)


def _link_counter(rank: Rank) -> int:
    counts = rank.emulated_host is not None and any(h[0] == rank.group.rank for h in rank.hosts)
    return bytes_sent(INTERFACE) if counts else 0


def common_barrier(rank: Rank) -> Callable[[], None]:
    """The same cheap barrier for every backend: ours, where there is one."""
    group = rank.group.with_prefix("align")
    group = dataclasses.replace(group, device=torch.device("cpu"))
    backend = "gloo" if rank.engine_problem else "gradwire"
    return rank.cached("align", lambda: connect(backend, group)).barrier


def time_operation(rank: Rank, trial: Operation, first: int, count: int) -> RankSamples:
    """Takes the samples numbered from `first`. All ranks go on after a fault, to stay in step."""
    align = common_barrier(rank)
    on_gpu = rank.group.device.type == "cuda"
    calls, clock = trial.calls(), time.perf_counter_ns
    timed = RankSamples([], None, trial.path)
    sent = _link_counter(rank)
    for sample in range(first, first + count):
        trial.prepare(sample)
        synchronize(rank)
        pauses_collector = gc.isenabled() and not trial.collects_garbage
        if pauses_collector:
            gc.disable()
        try:
            align()
            align()  # a rank that slept through the first would otherwise start late
            start = clock()
            for function, argument in calls:
                function(argument)
            if on_gpu:
                synchronize(rank)
            end = clock()
        finally:
            if pauses_collector:
                gc.enable()
        align()  # a rank that is done must not take memory or a core from one that is not
        timed.seconds.append(max(end - start, 1) / 1e9)
        timed.fault = timed.fault or trial.validate(sample)
        rank.heartbeat()
    timed.link_bytes = _link_counter(rank) - sent
    return timed
