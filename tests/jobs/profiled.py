"""Trains with DDP while rank 1 is slow. It can profile itself, or hang and dump its calls."""

import argparse
import os
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.autograd.profiler_legacy
import torch.distributed as dist
from torch.profiler import profile, schedule, tensorboard_trace_handler

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--profile-from", type=int)
parser.add_argument("--hang", action="store_true")
parser.add_argument("--legacy-profiler-on-rank-1", action="store_true")
options = parser.parse_args()
os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"  # lets the ranks share a GPU
dist.init_process_group(options.backend)
rank = dist.get_rank()
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1))
model = torch.nn.parallel.DistributedDataParallel(layers.to(options.device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def slowly(batch):
    time.sleep(0.1 * rank)
    return batch


def dump_and_exit():
    c10d = torch._C._distributed_c10d
    for folder, dump in (("pickled", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, f"trace_{rank}").write_bytes(dump())
    while len([*Path("json").iterdir()]) < dist.get_world_size():
        time.sleep(0.1)
    time.sleep(1)
    os._exit(0)


def train(steps, profiler=None):
    for inputs in torch.utils.data.DataLoader([torch.ones(8, 64)] * steps, None, collate_fn=slowly):
        optimizer.zero_grad()
        loss = model(inputs.to(options.device)).square().mean()
        loss.backward()  # reduces the gradients
        optimizer.step()
        dist.all_reduce(loss.detach())  # reduces the loss
        if profiler:
            profiler.step()


train(6)
with torch.autograd.profiler_legacy.profile(options.legacy_profiler_on_rank_1 and rank == 1):
    pass
train((options.profile_from or 14) - 6)
with (
    profile(
        schedule=schedule(wait=2, warmup=1, active=6, repeat=1),
        record_shapes=True,
        on_trace_ready=tensorboard_trace_handler("traces", use_gzip=True),
    )
    if options.profile_from
    else nullcontext()
) as profiler:
    train(10 * bool(profiler), profiler)
if options.hang:
    threading.Timer(2, dump_and_exit).start()
    time.sleep(600 * rank)
    dist.barrier()  # waits in vain
os.write(1, f"{rank} {layers[0].weight.sum().item()!r}\n".encode())
model = None  # Gloo can hang if DDP outlives its group
dist.destroy_process_group()
