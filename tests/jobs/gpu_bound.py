"""Trains with few and long kernels, so that the host runs many steps ahead of its GPU.

Rank 0 prints the seconds of a step on the GPU. With `ps`, nothing is closed and nobody waits.
"""

import os
import statistics
import sys
from datetime import timedelta
from itertools import pairwise

import torch
import torch.distributed as dist

import gradwire

way, steps = sys.argv[1], int(sys.argv[2])
os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"  # lets the ranks share a GPU
dist.init_process_group("nccl", timeout=timedelta(seconds=20))
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if way == "ps":
    optimizer = gradwire.DistributedOptimizer(optimizer, model, strategy="ps")
elif way == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
inputs, ends = torch.ones(8, 64).cuda(), []
for _ in range(steps):
    torch.cuda._sleep(4 * 10**7)  # cycles
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    if way == "by hand":
        dist.all_reduce(model[0].weight.grad)
    optimizer.step()
    ends.append(torch.cuda.Event(enable_timing=True))
    ends[-1].record()
if way != "ps" or dist.get_rank() == 0:
    torch.cuda.synchronize()
if dist.get_rank() == 0:
    print(statistics.median(a.elapsed_time(b) for a, b in pairwise(ends)) / 1000)
dist.destroy_process_group()
