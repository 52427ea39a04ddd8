"""An ordinary DDP script. Only the backend's name, and the import that registers it, are new.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import time

import torch
import torch.distributed as dist
from torch import nn

import gradwire.backend  # noqa: F401


def train() -> None:
    torch.manual_seed(0)
    teacher = torch.randn(784, 10)  # the data is synthetic: a random linear rule makes its labels
    network = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    torch.manual_seed(1 + dist.get_rank())
    start = time.perf_counter()
    for step in range(301):
        inputs = torch.randn(64, 784)
        loss = nn.functional.cross_entropy(model(inputs), (inputs @ teacher).argmax(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(f"{time.perf_counter() - start:.2f} s on {dist.get_backend()}")


if __name__ == "__main__":
    dist.init_process_group("gradwire")
    train()
    dist.destroy_process_group()  # once the model is gone: on Gloo, the other order can hang
