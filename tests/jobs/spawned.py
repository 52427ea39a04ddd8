"""Starts two ranks with mp.spawn, which train a GAN's two networks while rank 1 is slow."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(rank):
    generator, critic = (DistributedDataParallel(torch.nn.Linear(32, n)) for n in (32, 1))
    of_generator, of_critic = (torch.optim.SGD(m.parameters(), 0.01) for m in (generator, critic))
    for _ in range(12):
        time.sleep(0.1 * rank)
        critic(generator(torch.randn(4, 32)).detach()).mean().backward()
        of_critic.step()
        critic.module(generator(torch.randn(4, 32))).mean().backward()
        of_generator.step()


def main(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    train(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
