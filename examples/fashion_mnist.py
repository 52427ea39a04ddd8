"""Trains a classifier of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) on several workers.

    python examples/fashion_mnist.py --strategy ps

It saves a checkpoint after each epoch. Interrupt it and run it again, and it goes on from there.
The data comes from Debian's package dataset-fashion-mnist, or from the folder given with --data.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from gradwire import DistributedSGD, Replica

BATCH, IMAGES = 256, 60_000


def load(folder: Path, part: str) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return TensorDataset(read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--checkpoint", type=Path, default="fashion-mnist.ckpt")
    parser.add_argument("--strategy", choices=["ps", "allreduce", "simple"], default="ps")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=8)
    given = parser.parse_args()
    if not (given.data / "train-images-idx3-ubyte.gz").exists():
        parser.error(f"{given.data} has no data; install dataset-fashion-mnist, or use --data")
    steps_per_epoch = IMAGES // BATCH

    def create(worker: int, device: int) -> Replica:
        data = load(given.data, "train")
        share = DistributedSampler(data, given.workers, worker)
        batches = BatchSampler(share, BATCH // given.workers, drop_last=True)
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        optimizer = torch.optim.AdamW(module.parameters(), 3e-3, fused=True)
        return Replica(
            module,
            optimizer,
            DataLoader(data, batch_sampler=batches),
            lambda module, batch: nn.functional.cross_entropy(module(batch[0]), batch[1]),
            torch.optim.lr_scheduler.StepLR(optimizer, 2 * steps_per_epoch, 0.5),
        )

    def accuracy(replica: Replica) -> float:
        images, labels = load(given.data, "t10k").tensors
        with torch.no_grad():
            return (replica.module(images).argmax(1) == labels).float().mean().item()

    with DistributedSGD(create, given.workers, strategy=given.strategy) as sgd:
        done = 0
        if given.checkpoint.exists():
            done = sgd.restore_checkpoint(given.checkpoint) // steps_per_epoch
            print(f"Resuming after epoch {done}")
        for epoch in range(done, given.epochs):
            losses = [sgd.step(fetch_stats=True)["loss"] for _ in range(steps_per_epoch)]
            sgd.save_checkpoint(given.checkpoint)
            score = sgd.for_model(accuracy)
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.3f}, test accuracy {score:.1%}")


if __name__ == "__main__":
    main()
