"""An ordinary DDP training script, in which one cause of a slow or hung job can be planted.

    torchrun --nproc-per-node 2 benchmarks/planted.py straggler
    python benchmarks/planted.py healthy straggler hang

Without a launcher, it runs one job of two ranks for each cause in turn. Those ranks are forked, so
that torch is imported only once. It does not use Gradwire.
"""

import argparse
import gc
import multiprocessing
import os
import random
import socket
import time
from contextlib import nullcontext

import torch
import torch._dynamo  # the first optimizer would import it, in every forked rank anew
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

# The finding that each cause should get, and the ranks that it should name.
CAUSES = {
    "straggler": ("straggler", [1]),
    "slow-loader-on-one-rank": ("straggler", [0]),
    "uneven-work": ("uneven-work", []),
    "slow-data": ("slow-data", []),
    "epoch-start": ("slow-data", []),
    "evaluation-on-one-rank": ("long-steps", [0]),
    "exposed-communication": ("exposed-communication", []),
    "missing-no-sync": ("missing-no-sync", []),
    "no-gradient-sync": ("no-gradient-sync", []),
    "small-collectives": ("small-collectives", []),
    "gc-pauses": ("gc-pauses", [1]),
    "hang": ("hang", [1]),
    "fewer-batches": ("mismatch", [1]),
    "too-few-steps": ("inconclusive", []),
}
DELAY = 0.04
STEPS_PER_EPOCH = 10


class Batches(Dataset):
    """Holds whole batches, which take a while to load if that is the cause."""

    def __init__(self, cause: str, rank: int, rows: int) -> None:
        self.cause, self.rank, self.inputs = cause, rank, torch.randn(4 * rows, 256)

    def __len__(self) -> int:
        return STEPS_PER_EPOCH

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.cause == "slow-data" or (self.cause, self.rank) == ("slow-loader-on-one-rank", 0):
            time.sleep(DELAY)
        if self.cause == "epoch-start" and index == 0:
            time.sleep(10 * DELAY)
        rows = len(self.inputs) // 4
        if self.cause == "uneven-work":
            rows = random.choice([rows // 2, 3 * rows // 2])
        return self.inputs[:rows]


class Net(nn.Module):
    """Is a small network. With `row_seconds`, it also sleeps in the place of computing."""

    def __init__(self, width: int, delay: float, row_seconds: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
        self.table = nn.Parameter(torch.zeros(width))
        self.delay, self.row_seconds = delay, row_seconds

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(self.delay + self.row_seconds * len(inputs))
        return self.layers(inputs).square().mean() + self.table.sum()


def train(cause: str, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    rank, rows = dist.get_rank(), 16 if options.sleep else 2048
    rows //= 16 if cause == "exposed-communication" and not options.sleep else 1
    torch.manual_seed(rank)
    random.seed(rank + (os.getpid() if options.seed is None else options.seed))
    width = options.width if cause == "exposed-communication" else 1
    net = Net(width, DELAY * ((cause, rank) == ("straggler", 1)), options.sleep / rows)
    model = net if cause == "no-gradient-sync" else nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Batches(cause, rank, rows), batch_size=None)
    live_objects = [[] for _ in range(600_000 * ((cause, rank) == ("gc-pauses", 1)))]
    last = 5 if cause == "too-few-steps" else options.steps
    last -= (cause, rank) == ("fewer-batches", 1)
    step = 0
    while step < last:
        for inputs in loader:
            optimizer.zero_grad()
            accumulates = cause in ("missing-no-sync", "accumulation")
            if accumulates:
                with model.no_sync() if cause == "accumulation" else nullcontext():
                    model(inputs).backward()
            loss = model(inputs)
            loss.backward()
            optimizer.step()
            step += 1
            for _ in range(30 * (cause == "small-collectives")):
                dist.all_reduce(loss.detach())
            if live_objects and step % 6 == 0:
                gc.collect()
            if (cause, rank, step) == ("hang", 1, 12):
                time.sleep(600)
            if step == last:
                break
        if (cause, rank) == ("evaluation-on-one-rank", 0):
            with torch.no_grad():
                net(inputs), time.sleep(10 * DELAY)
    dist.barrier()
    dist.destroy_process_group()


def train_as_rank(rank: int, port: int, cause: str, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    train(cause, options)


def run_job(cause: str, options: argparse.Namespace) -> None:
    """Forks two ranks and waits for them. A job that hangs is killed, as by a scheduler."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train_as_rank, args=(r, port, cause, options)) for r in (0, 1)]
    for process in ranks:
        process.start()
    ranks[0].join(options.kill_after if cause in ("hang", "fewer-batches") else 120)
    for process in ranks:
        process.join(0.3)
        process.kill()
        process.join()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("causes", nargs="+", choices=[*CAUSES, "healthy", "accumulation"])
    parser.add_argument("--steps", type=int, default=35)
    parser.add_argument("--sleep", type=float, default=0, help="seconds in the place of compute")
    parser.add_argument("--width", type=int, default=5_000_000, help="of the large gradient")
    parser.add_argument("--kill-after", type=float, default=4)
    parser.add_argument("--seed", type=int, help="of the uneven batches; by default it varies")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for cause in options.causes:
        (train if "RANK" in os.environ else run_job)(cause, options)


if __name__ == "__main__":
    main()
