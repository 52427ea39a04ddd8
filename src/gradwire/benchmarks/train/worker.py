"""Runs the training benchmark on a rank."""

import gc
import hashlib
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_leaves

from gradwire.benchmarks.train.batches import RepeatableBatchIterator, seed_generators
from gradwire.errors import UsageError
from gradwire.harness.timing import (
    Call,
    Idle,
    Operation,
    RankSamples,
    common_barrier,
    synchronize,
    time_operation,
)
from gradwire.launch.rank import Rank
from gradwire.models.process_group import (
    as_default_group,
    init_default_group,
    torchrun_variables,
    world_of,
)
from gradwire.models.replicas import is_synthetic, make_replica
from gradwire.system.linux import peak_memory, reset_peak_memory
from gradwire.tracing.trace import StepTrace
from gradwire.training.checks.wrapping import checked_parameters
from gradwire.training.plan import Plan
from gradwire.training.stepper import Stepper
from gradwire.training.strategies.registry import OURS, STRATEGIES
from gradwire.training.trainer import Trainer

Context = Callable[[], AbstractContextManager[None]]


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """Tells a rank which model to train, with which strategy, and among which ranks."""

    model: str
    batch: int
    seq_len: int | None = None
    dtype: str | None = None
    accumulate: int = 1
    strategy: str
    plan: Plan
    members: tuple[int, ...]
    devices: int
    all_reduce_alg: str
    stage: int
    steps_per_sample: int = 1
    # DDP's gradient_as_bucket_view.
    as_views: bool = True


class StepAnalysis(msgspec.Struct):
    """Holds one rank's traces, the hash of its weights and its memory, from after the timing."""

    # A trace of each of a few more samples.
    steps: list[StepTrace]
    # Traces of a step's communication with no compute, a few times over.
    exchanges: list[StepTrace]
    weights: bytes
    state_bytes: int
    peak_bytes: int | None


def _torchrun_context(rank: Rank, members: tuple[int, ...]) -> Context:
    """Returns a context in which torch's default group is `members`. All ranks must call it."""
    init_default_group(rank.group)
    world, hosts = world_of([*members], rank.group.timeout), rank.hosts
    if rank.group.rank not in members:
        return nullcontext
    return partial(as_default_group, world, torchrun_variables(rank.group, hosts, [*members]))


def _unfreeze_gc() -> None:
    """Undoes `gc.freeze()`, so that collections take as long as they would in the user's job."""
    gc.unfreeze()
    gc.collect()


class _Training(Operation):
    """Runs training steps of one replica under one strategy."""

    collects_garbage = True

    def __init__(self, rank: Rank, setup: Setup, context: Context) -> None:
        """Builds the replica. Call it inside `context`, since it runs the user's code."""
        group, plan = rank.group.with_prefix(f"train {setup}").subset([*setup.members]), setup.plan
        self.context, self._heartbeat = context, rank.heartbeat
        if not is_synthetic(setup.model):
            rank.cached("gc unfrozen", _unfreeze_gc)
        # A creator that sets no seed of its own still makes the same data for every strategy.
        seed_generators(group.rank, group.rank, group.rank)
        where = divmod(group.rank, setup.devices)
        replica = make_replica(
            setup.model, *where, setup.batch, group.device, setup.seq_len, setup.dtype
        )
        self.batch_iterator = RepeatableBatchIterator(replica.batches)
        self.losses: list[Tensor] = []
        self.batch_sizes: list[int] = []
        self.path = "no exchange"
        self.ddp_options: list[str] = []
        strategy = STRATEGIES[setup.strategy]
        self.steps_per_sample = setup.steps_per_sample
        # Loading DDP's module registers our backend, so it comes before the group is made.
        make = strategy.load()
        self.stepper: Stepper
        if strategy.kind == "none":
            self.stepper = make(replica)
        elif strategy.kind == "torch":
            timeout = timedelta(seconds=group.timeout)
            # Bound to its GPU, NCCL connects at once, and no send makes a communicator of its own.
            bound = group.device if plan.backend == "nccl" else None
            theirs = dist.new_group(timeout=timeout, backend=plan.backend, device_id=bound)
            self.stepper = ddp = make(replica, self.batch_iterator, theirs, setup.as_views, plan)
            self.path = f"torch.distributed's {plan.backend}"
            as_views = setup.as_views and strategy.traffic != "fsdp"
            self.ddp_options += ["gradient_as_bucket_view"] * as_views
            self.ddp_options += ["find_unused_parameters"] * ddp.finds_unused
        else:
            self.stepper = Trainer(replica, group, plan, setup.devices, setup.all_reduce_alg)
            self.path = self.stepper.optimizer._context.comm.path(torch.float32)
        self.stepper.batch_iterator, self.stepper.accumulate = self.batch_iterator, setup.accumulate

    def prepare(self, sample: int) -> None:
        """Skips to batch number `sample`, if other cases took more steps to warm up."""
        while self.batch_iterator.position < sample:
            self.batch_iterator.take()
            self._heartbeat()
        self.batch_iterator.seed()

    def calls(self) -> list[Call]:
        return [(lambda _: self.losses.append(self.run_sample()), None)]

    def run_sample(self) -> Tensor:
        """Takes the steps of one sample, and returns the last one's loss."""
        self._taken_before = self.batch_iterator.samples_taken
        for _ in range(self.steps_per_sample - 1):
            self.stepper.step()
            self._heartbeat()
        return self.stepper.step()

    def validate(self, sample: int) -> str | None:
        trained = self.batch_iterator.samples_taken - self._taken_before
        self.batch_sizes.append(round(trained / self.steps_per_sample))
        loss = self.losses[-1].item()
        return None if math.isfinite(loss) else f"the loss became {loss}"


def _operations(rank: Rank) -> dict[Setup, Operation]:
    return rank.cached("training", dict)


def _close(operation: Operation | None) -> None:
    if isinstance(operation, _Training):
        operation.stepper.close()


def _operation(rank: Rank, setup: Setup) -> Operation:
    """Returns this rank's part in a case, and frees the models of an earlier tuning trial."""
    operations = _operations(rank)
    if setup not in operations:
        for earlier in [each for each in operations if each.stage != setup.stage]:
            _close(operations.pop(earlier))
        needs_torch = STRATEGIES[setup.strategy].kind == "torch" or not is_synthetic(setup.model)
        context = _torchrun_context(rank, setup.members) if needs_torch else nullcontext
        with context():
            is_member = rank.group.rank in setup.members
            operations[setup] = _Training(rank, setup, context) if is_member else Idle()
    return operations[setup]


def sample_training(rank: Rank, setup: Setup, first: int, count: int) -> RankSamples:
    """Times `count` steps, from batch number `first` or, if that is past, from the next batch."""
    operation = _operation(rank, setup)
    if not isinstance(operation, _Training):
        return time_operation(rank, operation, first, count)
    with operation.context():
        timed = time_operation(rank, operation, first, count)
    timed.losses, operation.losses = [loss.item() for loss in operation.losses], []
    timed.batch_sizes, operation.batch_sizes = operation.batch_sizes, []
    timed.batches_taken = operation.batch_iterator.position
    timed.ddp_options = operation.ddp_options
    return timed


def _hash_weights(stepper: Stepper) -> bytes:
    digest = hashlib.blake2b()
    for parameter in stepper.weights():
        digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def analyse_steps(rank: Rank, setup: Setup, steps: int) -> StepAnalysis | None:
    """Traces a few more steps, and their communication alone. Returns None on an idle rank."""
    operation, align, device = _operation(rank, setup), common_barrier(rank), rank.group.device
    _operations(rank).pop(replace(setup, as_views=not setup.as_views), None)
    gc.collect()
    resettable = reset_peak_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    def wait_for_compute() -> None:
        """Leaves NCCL's stream running, since waiting for it too would undo the overlap."""
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()

    def record(
        action: Callable[[_Training], object], step: int, wait: Callable[[], None]
    ) -> StepTrace:
        trace = StepTrace(source="train", rank=rank.group.rank, step=step)
        rank.heartbeat()
        operation.prepare(0)
        align()
        align()
        if isinstance(operation, _Training):
            operation.stepper.recorder.synchronize = wait
            operation.stepper.recorder.start(trace)
            action(operation)
        return trace

    context = operation.context if isinstance(operation, _Training) else nullcontext
    steps = math.ceil(steps / setup.steps_per_sample)
    with context():
        found = [record(_Training.run_sample, n, wait_for_compute) for n in range(steps)]
    peak = peak_memory() if resettable else None
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    # Now, since an exchange would bring replicas that had drifted back together.
    weights = _hash_weights(operation.stepper) if isinstance(operation, _Training) else b""
    with context():
        exchanges = [
            record(lambda each: each.stepper.exchange(), n, partial(synchronize, rank))
            for n in range(max(2, steps // 3))
        ]
    if not isinstance(operation, _Training):
        return None
    states = tree_leaves(operation.stepper.optimizer_states())
    return StepAnalysis(
        steps=found,
        exchanges=exchanges,
        weights=weights,
        state_bytes=sum(each.nbytes for each in states if isinstance(each, Tensor)),
        peak_bytes=peak,
    )


def refused_strategies(rank: Rank, model: str, strategies: list[str]) -> dict[str, str]:
    """Returns the strategies that refuse this model or its optimizer, each with its reason."""
    if is_synthetic(model):
        return {}
    with _torchrun_context(rank, tuple(range(rank.group.size)))():
        replica = make_replica(model, rank.group.rank, 0, 1, rank.group.device)
    reasons = {}
    for name in filter(OURS.__contains__, strategies):
        try:
            checked_parameters(replica.optimizer, replica.module, Plan(strategy=name))
        except UsageError as error:
            reasons[name] = str(error).partition(";")[0]
    return reasons
