"""What a checkpoint holds of a replica, and whether it fits another."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.training.checks.wrapping import all_parameters
from gradwire.training.optimizer import DistributedOptimizer
from gradwire.training.replica import Replica
from gradwire.training.tensors import match_state_layout


def _outside(replica: Replica) -> dict[str, Tensor]:
    """The optimizer's parameters that are not the module's, such as a loss's own."""
    inside = set(replica.module.parameters())
    everything = all_parameters(replica.optimizer, replica.module)
    return {name: each for name, each in everything.items() if each not in inside}


def _is_extra(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def extra_state(replica: Replica) -> dict[str, Any]:
    """What layers give by `get_extra_state`. No step makes it the same on all ranks."""
    return {name: each for name, each in replica.module.state_dict().items() if _is_extra(name)}


def _kind_of(scheduler: object) -> str:
    parts = ", ".join(map(_kind_of, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (parts and f"({parts})")


def _without_progress(replica: Replica) -> dict[str, Any]:
    """All but the optimizer's state and the scheduler's."""
    weights, optimizer = replica.module.state_dict(), replica.optimizer
    names = {each: name for name, each in all_parameters(optimizer, replica.module).items()}
    return {
        "module": weights,
        # Without them, layers take their state for an old version's, and convert it.
        "versions": getattr(weights, "_metadata", {}),
        "outside": _outside(replica),
        "optimizer": {
            "type": type(optimizer).__name__,
            "names": [[names[each] for each in g["params"]] for g in optimizer.param_groups],
        },
        "scheduler": replica.scheduler and {"type": _kind_of(replica.scheduler)},
    }


def state_of(replica: Replica, optimizer: DistributedOptimizer) -> dict[str, Any]:
    """Once the optimizer's state has been consolidated."""
    state = _without_progress(replica)
    state["optimizer"] |= optimizer.state_dict()
    if replica.scheduler:
        state["scheduler"]["state"] = replica.scheduler.state_dict()
    return state


def _resizable(replica: Replica) -> set[str]:
    """The buffers of layers that load in their own way, as a quantiser's, which grow with use."""
    return {
        name
        for prefix, layer in replica.module.named_modules(remove_duplicate=False)
        if not layer._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        for name, _ in layer.named_buffers(prefix, recurse=False)
    }


def _outline(state: dict[str, Any], resizable: set[str]) -> dict[str, object]:
    weights, groups = state["module"] | state["outside"], state["optimizer"]["names"]
    return {
        **{
            f"{name} as": "state"
            if name in resizable or _is_extra(name)
            else [*getattr(each, "shape", ())]
            for name, each in weights.items()
        },
        "the optimizer": state["optimizer"]["type"],
        "parameter groups of": [*map(len, groups)],
        **{f"{name} in group": number for number, names in enumerate(groups) for name in names},
        "the scheduler": (state["scheduler"] or {}).get("type", "none"),
    }


def check_fits(replica: Replica, state: dict[str, Any]) -> None:
    resizable = _resizable(replica)
    ours, theirs = _outline(_without_progress(replica), resizable), _outline(state, resizable)
    for what in ours | theirs:
        if ours.get(what) != theirs.get(what):
            raise UsageError(
                f"the checkpoint has {what} {theirs.get(what, 'missing')}, and the replica "
                f"{ours.get(what, 'missing')}; restore into the model that saved it"
            )


def _in_order_of(replica: Replica, saved: dict[str, Any]) -> dict[str, Any]:
    """torch pairs state with parameters by their order, which a set does not keep."""
    groups, wanted = [], _without_progress(replica)["optimizer"]["names"]
    for group, theirs, ours in zip(saved["param_groups"], saved["names"], wanted, strict=True):
        numbers = dict(zip(theirs, group["params"], strict=True))
        settings = {key: value for key, value in group.items() if key != "param_names"}
        groups.append(settings | {"params": [numbers[name] for name in ours]})
    rest = {key: value for key, value in saved.items() if key not in ("type", "names")}
    return rest | {"param_groups": groups}


def load_state(replica: Replica, optimizer: DistributedOptimizer, state: dict[str, Any]) -> None:
    """Loads a checkpoint's state, and takes each part out of `state` to free its memory early."""
    weights: Any = OrderedDict(state.pop("module"))
    weights._metadata = state["versions"]
    replica.module.load_state_dict(weights)
    del weights
    with torch.no_grad():
        for name, parameter in _outside(replica).items():
            parameter.copy_(state["outside"].pop(name))
    # The wrapper's load_state_dict does the same, but its argument would keep every tensor alive
    # beside the copy that is made in the parameter's layout.
    replica.optimizer.load_state_dict(_in_order_of(replica, state.pop("optimizer")))
    match_state_layout(replica.optimizer)
    optimizer.state = replica.optimizer.state  # tells the wrapper that the state is new
    if replica.scheduler:
        replica.scheduler.load_state_dict(state["scheduler"]["state"])
