"""What the training benchmark does on a rank."""

import gc
import hashlib
import math
import time
from functools import partial
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradwire.bench.pair import Idle
from gradwire.bench.stock import Stock, torch_group
from gradwire.bench.timing import Call, Timed, Trial, common_barrier, settle, time_trial
from gradwire.launch.rank import Rank
from gradwire.models.replicas import make_replica
from gradwire.plan.plan import Plan
from gradwire.sync.stepping import Stepper
from gradwire.sync.timeline import Span
from gradwire.sync.trainer import Trainer
from gradwire.system.linux import peak_memory, reset_peak_memory

STOCK = ("ddp", "zero")
ALONE = ("none", "single")


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    batch: int
    strategy: str
    plan: Plan
    members: tuple[int, ...]
    devices: int
    inside: str
    # DDP's gradient_as_bucket_view.
    as_views: bool = True


class Examined(msgspec.Struct):
    """One rank, after the timing."""

    # Of each of a few more steps, in seconds from its start.
    steps: list[list[Span]]
    weights: bytes
    batch: int
    state_bytes: int
    peak_bytes: int | None


class _Training(Trial):
    def __init__(self, rank: Rank, setup: Setup, theirs: Any) -> None:
        group, plan = rank.group.within(f"train {setup}").subset([*setup.members]), setup.plan
        where = divmod(group.rank, setup.devices)
        replica = make_replica(setup.model, *where, setup.batch, group.device)
        self.losses: list[Tensor] = []
        self.path = "no exchange"
        if setup.strategy in ALONE:
            self.stepper = Stepper(replica)
        elif setup.strategy in STOCK:
            zero = setup.strategy == "zero"
            self.stepper = Stock(replica, theirs, zero, setup.as_views, plan.bucket_bytes)
            self.path = f"{plan.backend}, gradient_as_bucket_view={setup.as_views}"
        else:
            self.stepper = Trainer(replica, group, plan, setup.devices, setup.inside)
            self.path = self.stepper.optimizer._links.comm.path(torch.float32)

    def calls(self) -> list[Call]:
        return [(lambda _: self.losses.append(self.stepper.step()), None)]

    def fault(self, sample: int) -> str | None:
        loss = self.losses[-1].item()
        return None if math.isfinite(loss) else f"the loss became {loss}"


def _trials(rank: Rank) -> dict[Setup, Trial]:
    return rank.keep("training", dict)


def _trial(rank: Rank, setup: Setup) -> Trial:
    trials = _trials(rank)
    if setup not in trials:
        stock = setup.strategy in STOCK
        theirs = torch_group(rank, [*setup.members], setup.plan.backend) if stock else None
        trials[setup] = (
            _Training(rank, setup, theirs) if rank.group.rank in setup.members else Idle()
        )
    return trials[setup]


def sample_training(rank: Rank, setup: Setup, first: int, count: int) -> Timed:
    trial = _trial(rank, setup)
    timed = time_trial(rank, trial, first, count)
    if isinstance(trial, _Training):
        timed.losses, trial.losses = [loss.item() for loss in trial.losses], []
    return timed


def _fingerprint(module: torch.nn.Module) -> bytes:
    digest = hashlib.blake2b()
    for parameter in module.parameters():
        digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def examine(rank: Rank, setup: Setup, steps: int) -> Examined | None:
    trial, align, device = _trial(rank, setup), common_barrier(rank), rank.group.device
    _trials(rank).pop(replace(setup, as_views=not setup.as_views), None)
    gc.collect()
    resettable = reset_peak_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    found = []
    for _ in range(steps):
        align()
        align()
        if isinstance(trial, _Training):
            timeline, origin = trial.stepper.timeline, time.perf_counter()
            timeline.settle = partial(settle, rank)
            timeline.start()
            trial.stepper.step()
            spans = timeline.spans or []
            found.append([s._replace(start=s.start - origin, end=s.end - origin) for s in spans])
        rank.beat()
    if not isinstance(trial, _Training):
        return None
    peak = peak_memory() if resettable else None
    stepper = trial.stepper
    # The longest of a few, since a pass may end with a short one. 0 if they hold no tensor.
    leaves = [tree_leaves(stepper.feed.take()) for _ in range(3)]
    sizes = [
        next((len(t) for t in each if isinstance(t, Tensor) and t.dim()), 0) for each in leaves
    ]
    states = tree_leaves(stepper.optimizer_states())
    return Examined(
        steps=found,
        weights=_fingerprint(stepper.replica.module),
        batch=max(sizes),
        state_bytes=sum(each.nbytes for each in states if isinstance(each, Tensor)),
        peak_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak,
    )
