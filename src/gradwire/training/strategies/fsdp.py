"""Runs the baseline `fsdp`: PyTorch's FSDP2, which shards weights, gradients and the optimizer."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from gradwire.training.plan import Plan
from gradwire.training.replica import BatchIterator, Replica
from gradwire.training.stepper import Stepper
from gradwire.training.tensors import group_indices

# A smaller block is gathered with the module around it.
_LEAST_UNIT_BYTES = 2**20


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the blocks to shard apart: the members of the outermost lists of layers."""
    for child in module.children():
        if isinstance(module, nn.Sequential | nn.ModuleList) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        ):
            if sum(each.nbytes for each in child.parameters()) >= _LEAST_UNIT_BYTES:
                yield child
        else:
            yield from _units(child)


def _local(value: Any) -> Any:
    return value.to_local() if isinstance(value, DTensor) else value


class FSDPBaseline(Stepper):
    """Runs steps under `fully_shard`, which communicates for every micro-batch."""

    finds_unused = False

    def __init__(
        self, replica: Replica, batch_iterator: BatchIterator, group: Any, _: bool, __: Plan
    ) -> None:
        super().__init__(replica)
        module, optimizer = replica.module, replica.optimizer
        names = {each: name for name, each in module.named_parameters()}
        mesh = DeviceMesh.from_group(group, next(module.parameters()).device.type)
        for each in module.parameters():  # FSDP cuts them by rows, and does not copy rank 0's
            each.data = each.data.contiguous()
            group.broadcast(each.data, 0).wait()
        for unit in _units(module):
            fully_shard(unit, mesh=mesh)
        # By default the outermost unit stays gathered, which `predict` does not assume.
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
        sharded = dict(module.named_parameters())
        for held in optimizer.param_groups:
            held["params"] = [sharded[names[p]] if p in names else p for p in held["params"]]
        optimizer.state.clear()

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [
            {key: _local(e) for key, e in state.items()} for state in super().optimizer_states()
        ]

    def weights(self) -> Iterator[Tensor]:
        for each in group_indices(self.optimizer):
            yield each.full_tensor() if isinstance(each, DTensor) else each
