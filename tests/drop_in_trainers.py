"""Trains small models with DDP, ZeRO, FSDP2, tensor parallelism and torch.compile.

Each entry of `TRAINERS` takes a process group, and returns tensors that must be the same on our
backend as on Gloo.
"""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    """Has buffers, an embedding that can be sparse, and a layer that `skips` leaves unused."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 16)
        self.first, self.second, self.optional = (nn.Linear(16, 16) for _ in range(3))
        self.norm = nn.BatchNorm1d(16)
        self.skips = False

    def forward(self, x):
        x = x + self.table(torch.arange(len(x)))
        x = self.second(self.norm(self.first(x)).relu())
        return x if self.skips else self.optional(x)


def _train(model, optimizer, seed, steps=4):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 16, generator=generator)).square().mean().backward()
        optimizer.step()


def ddp(group, hook=None, state=None, skips=False, sparse=False, zero=False, **options):
    """Trains `Net` with DistributedDataParallel, and returns its state dict."""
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


def ddp_with_builtin_hook(group, name):
    """Trains with the DDP communication hook of torch's that is called `name`."""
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


def join_dividing_by_the_ranks_left(group, hook=False, late=False, **options):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    torch.manual_seed(0)
    model = DistributedDataParallel(Net(), process_group=group, **options)
    if hook:
        model.register_comm_hook(group, allreduce_hook)
    with model.join(divide_by_initial_world_size=False):
        # The count of ranks is then still under way when DDP takes it over.
        time.sleep(0.3 * (late and dist.get_rank() == 0))
        _train(model, torch.optim.SGD(model.parameters(), lr=0.1), 0, 2 + dist.get_rank())
    return dict(model.module.named_parameters())


def join_with_zero(group):
    from torch.distributed.algorithms.join import Join
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    model = DistributedDataParallel(Net(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, group, lr=0.1)
    with Join([model, optimizer], divide_by_initial_world_size=False):
        _train(model, optimizer, 0, 2 + dist.get_rank())
    return dict(model.module.named_parameters())


def join_that_throws(group):
    torch.manual_seed(0)
    model = DistributedDataParallel(Net(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    joining = model.join(throw_on_early_termination=True)
    with pytest.raises(RuntimeError, match="exhausted"), joining:
        _train(model, optimizer, 0, 2 + dist.get_rank())
    return dict(model.module.named_parameters())


def compiled(group, inner=False, python_reducer=False):
    """Trains with torch.compile around DDP, or inside it if `inner` is set."""
    torch.compiler.reset()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 30), nn.ReLU(), nn.Linear(30, 16))
    settings = (
        {"optimize_ddp": "python_reducer", "compiled_autograd": True} if python_reducer else {}
    )
    with torch._dynamo.config.patch(settings):
        if inner:
            model = torch.compile(net, backend="aot_eager")
            model = DistributedDataParallel(model, process_group=group)
        else:
            model = DistributedDataParallel(net, process_group=group)
            model = torch.compile(model, backend="aot_eager")
        _train(model, torch.optim.SGD(net.parameters(), lr=0.1), dist.get_rank())
    return net.state_dict()


def compiled_collectives(group):
    """Makes calls that Dynamo traces, and calls at which it has to break the graph."""
    from torch.distributed import _functional_collectives as functional

    def traced(x):
        y = x + 1
        dist.all_reduce(y, group=group)
        return y, functional.all_reduce(y, "max", group) * 2

    def with_breaks(x):
        y = x + 1
        dist.all_reduce(y, group=group, async_op=True).wait()
        dist.barrier(group)
        z = dist.all_reduce(y * 2, group=group, async_op=True).get_future().wait()[0]
        dist.all_reduce(z, group=group)
        return y, z + 1

    torch.compiler.reset()
    x = torch.full((3,), float(dist.get_rank()))
    whole = torch.compile(traced, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    return [*whole(x), *torch.compile(with_breaks, backend="aot_eager")(x)]


def _mesh(group):
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

    if group is dist.group.WORLD:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return DeviceMesh.from_group(group, "cpu")


def _train_sharded(group, shard, seed):
    """Trains a model that `shard` has split over the ranks, and returns its full tensors."""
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

    return _train_sharded(group, shard, dist.get_rank())


def tensor_parallel(group):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return _train_sharded(group, partial(parallel.parallelize_module, parallelize_plan=plan), 0)


TRAINERS = {
    "ddp": ddp,
    "small buckets as views": partial(ddp, bucket_cap_mb=0.001, gradient_as_bucket_view=True),
    "unused parameters": partial(ddp, skips=True, find_unused_parameters=True),
    "static graph": partial(ddp, static_graph=True),
    "sparse gradients": partial(ddp, sparse=True),
    "zero": partial(ddp, zero=True),
    "uneven inputs": uneven_inputs,
    "join, dividing by the ranks left": partial(join_dividing_by_the_ranks_left, late=True),
    "join with a hook": partial(join_dividing_by_the_ranks_left, hook=True),
    "join with unused parameters": partial(
        join_dividing_by_the_ranks_left, find_unused_parameters=True
    ),
    "join with zero": join_with_zero,
    "join that throws": join_that_throws,
    "compiled around ddp": compiled,
    "compiled inside ddp": partial(compiled, inner=True),
    "compiled with the python reducer": partial(compiled, python_reducer=True),
    "compiled collectives": compiled_collectives,
    **{
        name: partial(ddp_with_builtin_hook, name=name)
        for name in ("allreduce_hook", "fp16_compress_hook", "powerSGD_hook")
    },
    "fsdp2": fsdp2,
    "tensor parallel": tensor_parallel,
}
