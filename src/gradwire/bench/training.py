"""What the training benchmark does on a rank."""

import gc
import hashlib
import math
import time
from collections.abc import Callable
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
from gradwire.errors import UsageError
from gradwire.launch.rank import Rank
from gradwire.models.replicas import is_synthetic, make_replica
from gradwire.plan.plan import Plan
from gradwire.plan.strategies import ALONE, STOCK
from gradwire.sync.checks import checked_parameters
from gradwire.sync.stepping import Stepper
from gradwire.sync.timeline import Span
from gradwire.sync.trainer import Trainer
from gradwire.system.linux import peak_memory, reset_peak_memory


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    batch: int
    strategy: str
    plan: Plan
    members: tuple[int, ...]
    devices: int
    inside: str
    stage: int
    # DDP's gradient_as_bucket_view.
    as_views: bool = True


class Examined(msgspec.Struct):
    """One rank, after the timing."""

    # Of each of a few more steps, in seconds from its start.
    steps: list[list[Span]]
    # Of a step's communication with no compute, a few times over.
    exchanges: list[list[Span]]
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
        self.ddp_options: list[str] = []
        if setup.strategy in ALONE:
            self.stepper = Stepper(replica)
        elif setup.strategy in STOCK:
            zero = setup.strategy == "zero"
            self.stepper = Stock(replica, theirs, zero, setup.as_views, plan.bucket_bytes)
            self.path = f"torch.distributed's {plan.backend}"
            self.ddp_options += ["gradient_as_bucket_view"] * setup.as_views
            self.ddp_options += ["find_unused_parameters"] * self.stepper.finds_unused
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


def _let_go(trial: Trial | None) -> None:
    if isinstance(trial, _Training):
        trial.stepper.close()


def _trial(rank: Rank, setup: Setup) -> Trial:
    trials = _trials(rank)
    if setup not in trials:
        for earlier in [each for each in trials if each.stage != setup.stage]:
            _let_go(trials.pop(earlier))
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
        timed.ddp_options = trial.ddp_options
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

    def watch(action: Callable[[Stepper], object]) -> list[Span]:
        rank.beat()
        align()
        align()
        if not isinstance(trial, _Training):
            return []
        timeline, origin = trial.stepper.timeline, time.perf_counter()
        timeline.settle = partial(settle, rank)
        timeline.start()
        action(trial.stepper)
        spans = timeline.spans or []
        return [span._replace(start=span.start - origin, end=span.end - origin) for span in spans]

    found = [watch(lambda stepper: stepper.step()) for _ in range(steps)]
    peak = peak_memory() if resettable else None
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    # Now, since an exchange would bring replicas that had drifted back together.
    weights = _fingerprint(trial.stepper.replica.module) if isinstance(trial, _Training) else b""
    exchanges = [watch(lambda stepper: stepper.exchange()) for _ in range(max(2, steps // 3))]
    if not isinstance(trial, _Training):
        return None
    stepper = trial.stepper
    # The longest of a few, since a pass may end with a short one. 0 if they hold no tensor.
    leaves = [tree_leaves(stepper.feed.take()) for _ in range(3)]
    sizes = [
        next((len(t) for t in each if isinstance(t, Tensor) and t.dim()), 0) for each in leaves
    ]
    states = tree_leaves(stepper.optimizer_states())
    return Examined(
        steps=found,
        exchanges=exchanges,
        weights=weights,
        batch=max(sizes),
        state_bytes=sum(each.nbytes for each in states if isinstance(each, Tensor)),
        peak_bytes=peak,
    )


def ps_refusal(rank: Rank, model: str) -> str | None:
    """Why `ps` would not take this model and its optimizer, if so."""
    if is_synthetic(model):
        return None
    replica = make_replica(model, rank.group.rank, 0, 1, rank.group.device)
    try:
        checked_parameters(replica.optimizer, replica.module, Plan(strategy="ps"))
    except UsageError as error:
        return str(error).partition(";")[0]
    return None
