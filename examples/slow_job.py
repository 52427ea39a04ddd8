"""An ordinary DDP script with a common flaw, which `gradwire watch` finds. `make run` runs this:

    gradwire watch --ranks 2 -- python examples/slow_job.py

It accumulates gradients over four micro-batches, but without `no_sync()`, so DDP exchanges them
four times in each step. `--fixed` adds what is missing.
"""

import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

MICRO_BATCHES = 4


def train(fixed: bool) -> None:
    network = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(30):
        optimizer.zero_grad()
        for index in range(MICRO_BATCHES):
            inputs = torch.randn(64, 784)
            with model.no_sync() if fixed and index < MICRO_BATCHES - 1 else nullcontext():
                nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
        optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train("--fixed" in sys.argv)
    dist.destroy_process_group()
