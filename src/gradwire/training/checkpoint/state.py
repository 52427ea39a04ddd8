"""Collects a replica's state for a checkpoint, checks that a saved state fits, and loads it."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.training.checks.wrapping import all_parameters
from gradwire.training.replica import Replica
from gradwire.training.tensors import match_layouts


def _external_parameters(replica: Replica) -> dict[str, Tensor]:
    """Returns the optimizer's parameters that are not the module's, such as those of a loss."""
    inside = set(replica.module.parameters())
    everything = all_parameters(replica.optimizer, replica.module)
    return {name: each for name, each in everything.items() if each not in inside}


def _is_extra(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def extra_state(replica: Replica) -> dict[str, Any]:
    """Returns what the layers' `get_extra_state` gives. Steps do not synchronise it."""
    return {name: each for name, each in replica.module.state_dict().items() if _is_extra(name)}


def _scheduler_type(scheduler: object) -> str:
    """Returns the scheduler's class name, with those of any schedulers that it chains."""
    parts = ", ".join(map(_scheduler_type, getattr(scheduler, "_schedulers", ())))
    return type(scheduler).__name__ + (parts and f"({parts})")


def _base_state(replica: Replica) -> dict[str, Any]:
    """Returns the shared state, except for the optimizer's and the scheduler's state dicts."""
    weights, optimizer = replica.module.state_dict(), replica.optimizer
    names = {each: name for name, each in all_parameters(optimizer, replica.module).items()}
    return {
        "module": weights,
        # Without these, layers assume that their state is from an old version, and convert it.
        "versions": getattr(weights, "_metadata", {}),
        "outside": _external_parameters(replica),
        "optimizer": {
            "type": type(optimizer).__name__,
            "names": [[names[each] for each in g["params"]] for g in optimizer.param_groups],
        },
        "scheduler": replica.scheduler and {"type": _scheduler_type(replica.scheduler)},
    }


def state_of(replica: Replica) -> dict[str, Any]:
    """Returns the state that all ranks share. Consolidate the optimizer's state first."""
    state = _base_state(replica)
    state["optimizer"] |= replica.optimizer.state_dict()
    if replica.scheduler:
        state["scheduler"]["state"] = replica.scheduler.state_dict()
    return state


def _resizable_buffers(replica: Replica) -> set[str]:
    """Returns the names of the buffers whose shapes need not match the checkpoint's.

    They belong to layers that load in their own way, such as a quantiser, whose buffers grow with
    use.
    """
    return {
        name
        for prefix, layer in replica.module.named_modules(remove_duplicate=False)
        if not layer._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        for name, _ in layer.named_buffers(prefix, recurse=False)
    }


def _describe(state: dict[str, Any], resizable: set[str]) -> dict[str, object]:
    """Returns what must match between a checkpoint and a replica, keyed by words for the error."""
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
    """Raises a UsageError if the state is of another model, optimizer or scheduler."""
    resizable = _resizable_buffers(replica)
    ours, theirs = _describe(_base_state(replica), resizable), _describe(state, resizable)
    for what in ours | theirs:
        if ours.get(what) != theirs.get(what):
            raise UsageError(
                f"the checkpoint has {what} {theirs.get(what, 'missing')}, and the replica "
                f"{ours.get(what, 'missing')}; restore into the model that saved it"
            )


def _reorder_optimizer_state(replica: Replica, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved optimizer's state dict, with its parameters in the replica's order.

    torch pairs state with parameters by position, which changes between runs if they came from a
    set.
    """
    groups, wanted = [], _base_state(replica)["optimizer"]["names"]
    for group, theirs, ours in zip(saved["param_groups"], saved["names"], wanted, strict=True):
        numbers = dict(zip(theirs, group["params"], strict=True))
        settings = {key: value for key, value in group.items() if key != "param_names"}
        groups.append(settings | {"params": [numbers[name] for name in ours]})
    rest = {key: value for key, value in saved.items() if key not in ("type", "names")}
    return rest | {"param_groups": groups}


def load_state(replica: Replica, state: dict[str, Any]) -> None:
    """Loads a checkpoint's state, and takes each part out of `state` to free its memory early."""
    weights: Any = OrderedDict(state.pop("module"))
    weights._metadata = state["versions"]
    replica.module.load_state_dict(weights)
    del weights
    with torch.no_grad():
        for name, parameter in _external_parameters(replica).items():
            parameter.copy_(state["outside"].pop(name))
    # The wrapper's load_state_dict does the same, but its argument would keep every tensor alive
    # beside the copy that is made in the parameter's layout.
    replica.optimizer.load_state_dict(_reorder_optimizer_state(replica, state.pop("optimizer")))
    match_layouts(replica.optimizer)
    if replica.scheduler:
        replica.scheduler.load_state_dict(state["scheduler"]["state"])
