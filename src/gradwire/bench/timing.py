"""The one timing loop. It runs on every rank, for every benchmark."""

import dataclasses
import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec
import torch

from gradwire.comm.backends import connect
from gradwire.comm.base import Comm
from gradwire.errors import UnavailableError
from gradwire.launch.rank import Rank


class Trial(ABC):
    """One case, on one rank. A benchmark supplies its inputs, its calls and its check."""

    # The way that the bytes take.
    path: str

    @abstractmethod
    def prepare(self, sample: int) -> None:
        """Rewrites the inputs."""

    @abstractmethod
    def calls(self) -> list[tuple[Callable[[torch.Tensor], object], torch.Tensor]]:
        """What one sample times, in order."""

    @abstractmethod
    def fault(self, sample: int) -> str | None:
        """What is wrong with the outputs, if anything."""


class Timed(msgspec.Struct):
    """One rank's samples, each the time of all of a trial's calls."""

    seconds: list[float]
    fault: str | None
    path: str


def comm_of(rank: Rank, backend: str, variant: int = 0) -> Comm:
    name = f"{backend}.{variant}"
    return rank.keep(name, lambda: connect(backend, rank.group.within(name), variant))


def common_barrier(rank: Rank) -> Callable[[], None]:
    """The same cheap barrier for every backend: ours, where there is one."""
    group = rank.group.within("align")
    group = dataclasses.replace(group, device=torch.device("cpu"))
    try:
        return rank.keep("align", lambda: connect("gradwire", group)).barrier
    except UnavailableError:
        return rank.keep("align", lambda: connect("gloo", group.within("gloo"))).barrier


def time_trial(rank: Rank, trial: Trial, first: int, count: int) -> Timed:
    """Takes the samples numbered from `first`. All ranks go on after a fault, to stay in step."""
    align = common_barrier(rank)
    device = rank.group.device
    settle = (lambda: torch.cuda.synchronize(device)) if device.type == "cuda" else None
    calls, clock = trial.calls(), time.perf_counter_ns
    timed = Timed([], None, trial.path)
    for sample in range(first, first + count):
        trial.prepare(sample)
        if settle:
            settle()
        gc.disable()
        try:
            align()
            align()  # a rank that slept through the first would otherwise start late
            start = clock()
            for function, argument in calls:
                function(argument)
            if settle:
                settle()
            end = clock()
        finally:
            gc.enable()
        align()  # a rank that is done must not take memory or a core from one that is not
        timed.seconds.append(max(end - start, 1) / 1e9)
        timed.fault = timed.fault or trial.fault(sample)
        rank.beat()
    return timed
