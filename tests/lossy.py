"""Holds what the tests of quantised gradients and of `diloco` share."""

import io

import torch
import torch.distributed as dist
from torch import nn

# Each is a number of ranks, and their number on each emulated host.
LAYOUTS = [(3, ()), (4, (2, 2)), (4, (3, 1))]


class Net(nn.Module):
    """Has scalar, channels-last, frozen, unused and large weights, and a rare branch."""

    def __init__(self, seed=0, has_unused=True):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.up, self.down = nn.Linear(12, 301), nn.Linear(301, 12)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        if has_unused:
            self.unused, self.rare = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, step, rank):
        generator = torch.Generator().manual_seed(100 * step + rank)
        x = torch.randn(4, 2, 3, 3, generator=generator).to(self.scale.dtype)
        x = self.down(self.up(self.frozen(self.conv(x).flatten(1))).tanh()) * self.scale
        is_rare = hasattr(self, "rare") and rank == 0 and step % 3 == 1
        return ((self.rare(x) if is_rare else x) - 1).square().mean()


def flat(tensors):
    return torch.cat([each.detach().flatten() for each in tensors])


def weights(module):
    return flat(module.parameters())


def on_each_rank(tensor):
    found = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(found, tensor)
    return found


def is_same_everywhere(tensor):
    return all(torch.equal(each, tensor) for each in on_each_rank(tensor))


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def from_rank_0(state):
    dist.broadcast_object_list(held := [through_a_file(state)], 0)
    return held[0]


def train(module, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        module(step, dist.get_rank()).backward()
        optimizer.step()
