"""Trains a task of quality_tasks.py with one method, on a rank, and records the held-out loss."""

import math
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from quality_tasks import TASKS, Data
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from gradwire import DistributedOptimizer, Plan
from gradwire.hooks import QuantizedState, quantized_hook
from gradwire.launch.rank import Rank

# This is a whole number of periods of diloco, so that no fragment travels while the clock stands.
EVALUATE_EVERY = 60
HOOKS = {
    "DDP": None,
    "fp16 hook": lambda: (None, default_hooks.fp16_compress_hook),
    "PowerSGD": lambda: (
        powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2),
        powerSGD_hook.powerSGD_hook,
    ),
    "int8 hook": lambda: (QuantizedState(bits=8), quantized_hook),
    "int4 hook": lambda: (QuantizedState(bits=4), quantized_hook),
}
PLANS = {
    "diloco": Plan(strategy="diloco"),
    "diloco, int4, 5 overlapped": Plan(strategy="diloco", wire_dtype="int4", overlap_steps=5),
}


def _loss(scores: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


@torch.no_grad()
def _evaluate(module: nn.Module, data: Data) -> list[float]:
    """Returns the loss and the accuracy. The ranks, which hold the same weights, share the work."""
    inputs, labels = (each[dist.get_rank() :: dist.get_world_size()] for each in data)
    scores = module(inputs)
    right = (scores.argmax(-1) == labels).sum()
    sums = torch.stack([_loss(scores, labels) * labels.numel(), right.float()])
    dist.all_reduce(sums)
    return (sums / data[1].numel()).tolist()


def train(rank: Rank, task_name: str, method: str, seed: int) -> list[list[float]]:
    """Returns the seconds of training so far, the loss and the accuracy, at each evaluation."""
    group, task = rank.group, TASKS[task_name]
    if not dist.is_initialized():
        store = group.with_prefix("torch").store
        dist.init_process_group("gloo", store=store, rank=group.rank, world_size=group.size)
    (inputs, labels), held_out = rank.cached(task_name, task.load)
    torch.manual_seed(seed)
    module = wrapped = task.module()
    optimizer = torch.optim.AdamW(module.parameters(), task.learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + math.cos(math.pi * step / task.steps)) / 2
    )
    if method in PLANS:
        optimizer = DistributedOptimizer(optimizer, module, plan=PLANS[method])
    else:
        wrapped = DistributedDataParallel(module, gradient_as_bucket_view=True)
        if HOOKS[method]:
            wrapped.register_comm_hook(*HOOKS[method]())
    generator = torch.Generator().manual_seed(1000 * seed + group.rank)
    batches = torch.randint(len(inputs), (task.steps, task.batch), generator=generator)
    seconds, curve = 0.0, []
    for some in batches.split(EVALUATE_EVERY):
        dist.barrier()
        start = time.perf_counter()
        for batch in some:
            optimizer.zero_grad()
            _loss(wrapped(inputs[batch]), labels[batch]).backward()
            optimizer.step()
            scheduler.step()
        seconds += time.perf_counter() - start
        with optimizer.shared_weights() if method in PLANS else nullcontext():
            curve.append([seconds, *_evaluate(module, held_out)])
        rank.heartbeat()
    return curve
