"""Checks a module and its optimizer before they are wrapped."""

from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.comm.group import Group
from gradwire.comm.store import StoreAllGather
from gradwire.errors import MismatchError, UsageError
from gradwire.training.checks.replicas import first_difference
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import STRATEGIES
from gradwire.training.tensors import group_indices


def all_parameters(optimizer: Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Returns the module's parameters by name, and any others of the optimizer, such as a loss's.

    Tied weights appear once. Raises a UsageError if either argument is of the wrong kind.
    """
    if not isinstance(optimizer, Optimizer) or hasattr(optimizer, "no_sync"):
        raise UsageError("the first argument must be a plain torch optimizer, and the module next")
    if not isinstance(module, nn.Module) or isinstance(module, nn.parallel.DistributedDataParallel):
        raise UsageError("the second argument must be the module itself, without DDP around it")
    named: dict[str, Tensor] = dict(module.named_parameters())
    known = set(named.values())
    others = [p for p in group_indices(optimizer) if p not in known]
    return named | {f"the optimizer's parameter {i}": each for i, each in enumerate(others)}


def checked_parameters(optimizer: Optimizer, module: nn.Module, plan: Plan) -> dict[str, Tensor]:
    """Returns the trainable parameters by name. Raises if the plan's strategy cannot train them."""
    everything = all_parameters(optimizer, module)
    named = {name: p for name, p in everything.items() if p.requires_grad and p.numel()}
    if len({each.device for each in named.values()}) != 1:
        raise UsageError("the module needs trainable parameters, all on one device; move it first")
    for name, layer in module.named_modules():
        if (
            isinstance(layer, nn.Embedding | nn.EmbeddingBag)
            and layer.sparse
            and layer.weight.requires_grad
        ):
            raise UsageError(
                f"{name or 'the module'} has sparse gradients; make it with sparse=False, "
                "or use DistributedDataParallel"
            )
    for name, parameter in named.items():
        if type(parameter) not in (nn.Parameter, Tensor) or not parameter.is_floating_point():
            raise UsageError(f"{name} is not a plain, real tensor; use DistributedDataParallel")
    STRATEGIES[plan.strategy].load().check_supported(optimizer, named)
    return named


def check_alike(group: Group, plan: Plan, optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    """Raises a MismatchError unless all ranks have the same plan, optimizer and tensors."""
    groups = group_indices(optimizer)
    lines = [repr(plan), type(optimizer).__name__] + [
        f"{name} of {[*each.shape]} x {each.dtype}{', trainable' * each.requires_grad}"
        f"{'' if each.is_contiguous() else f', with strides {each.stride()}'}"
        f"{f', in parameter group {groups[each]}' if each in groups else ''}"
        for name, each in tensors.items()
    ]
    all_lines = StoreAllGather(group.with_prefix("agreement")).exchange(lines, list[str])
    if difference := first_difference(group, all_lines):
        raise MismatchError(f"the ranks disagree: {difference}; build the same on every rank")
