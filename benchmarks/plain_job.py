"""An ordinary DDP script that imports nothing of Gradwire. By default its gradients take 40 MB."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


def train(flags: argparse.Namespace) -> None:
    torch.manual_seed(0)
    hidden = [part for _ in range(2) for part in (nn.Linear(flags.width, flags.width), nn.ReLU())]
    network = nn.Sequential(nn.Linear(784, flags.width), *hidden, nn.Linear(flags.width, 10))
    model = network if flags.without_ddp else nn.parallel.DistributedDataParallel(network)
    if flags.own_hook:
        model.register_comm_hook(None, allreduce_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(flags.steps):
        inputs = torch.randn(flags.batch, 784)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
        optimizer.step()
    if flags.save and dist.get_rank() == 0:
        torch.save(network.state_dict(), flags.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--backend", help="by default torch chooses, and on CPUs takes Gloo")
    parser.add_argument("--own-hook", action="store_true")
    parser.add_argument("--without-ddp", action="store_true")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    dist.init_process_group(arguments.backend)
    train(arguments)
    dist.destroy_process_group()
