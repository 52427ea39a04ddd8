"""What sits on top of a backend. Each trains on a group, and returns what Gloo's must equal."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 16)
        self.first, self.second, self.spare = (nn.Linear(16, 16) for _ in range(3))
        self.norm = nn.BatchNorm1d(16)
        self.skips = False

    def forward(self, x):
        x = x + self.table(torch.arange(len(x)))
        x = self.second(self.norm(self.first(x)).relu())
        return x if self.skips else self.spare(x)


def _train(model, optimizer, seed, steps=4):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 16, generator=generator)).square().mean().backward()
        optimizer.step()


def ddp(group, hook=None, state=None, skips=False, sparse=False, zero=False, **options):
    torch.manual_seed(dist.get_rank())  # so that the first broadcast matters
    net = Net()
    net.skips, net.table.sparse = skips and dist.get_rank() == 1, sparse
    model = DistributedDataParallel(net, process_group=group, **options)
    if hook:
        model.register_comm_hook(state or group, hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, group, lr=0.1, momentum=0.9
        )
    _train(model, optimizer, dist.get_rank())
    if zero:
        optimizer.consolidate_state_dict()
    return net.state_dict()


def stock_hook(group, name):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    if "powerSGD" not in name:
        return ddp(group, getattr(default_hooks, name))
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.5)
    return ddp(group, getattr(powerSGD_hook, name), state)


def uneven_inputs(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(), process_group=group)
    with model.join():
        with model.no_sync():
            model(torch.ones(8, 16).cumsum(0)).sum().backward()
        _train(model, torch.optim.SGD(model.parameters(), lr=0.1), 0, 2 + dist.get_rank())
    return dict(model.module.named_parameters())


def _mesh(group):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if group is dist.group.WORLD:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return DeviceMesh.from_group(group, "cpu")


def _sharded(group, shard, seed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 30), nn.ReLU(), nn.Linear(30, 16))
    shard(model, _mesh(group))
    _train(model, torch.optim.SGD(model.parameters(), lr=0.1), seed)
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def fsdp2(group):
    from torch.distributed.fsdp import fully_shard

    def shard(model, mesh):
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)

    return _sharded(group, shard, dist.get_rank())


def tensor_parallel(group):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return _sharded(group, lambda model, mesh: parallel.parallelize_module(model, mesh, plan), 0)


TRAINERS = {
    "ddp": ddp,
    "small buckets as views": partial(ddp, bucket_cap_mb=0.001, gradient_as_bucket_view=True),
    "unused parameters": partial(ddp, skips=True, find_unused_parameters=True),
    "static graph": partial(ddp, static_graph=True),
    "sparse gradients": partial(ddp, sparse=True),
    "zero": partial(ddp, zero=True),
    "uneven inputs": uneven_inputs,
    **{
        name: partial(stock_hook, name=name)
        for name in ("allreduce_hook", "fp16_compress_hook", "powerSGD_hook")
    },
    "fsdp2": fsdp2,
    "tensor parallel": tensor_parallel,
}
