"""What `--model` trains: the user's own replica, or a module of ours on synthetic data."""

from typing import Any

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.models.builtin import MODULES
from gradwire.models.hub import hub_module
from gradwire.models.user import user_replica
from gradwire.training.replica import Replica

TOKENS = 128
_INPUTS = {"mlp": (784,), "mlp-small": (784,), "transformer": (TOKENS, 512)}
_IMAGE = (3, 224, 224)
# Made beforehand, so that drawing them is not timed.
_BATCHES = 4


def is_synthetic(name: str) -> bool:
    return name in MODULES or name.startswith("hf:")


def check_trainable(name: str, trainable: bool) -> None:
    """`trainable` is that of the model's shapes."""
    if not trainable:
        raise UsageError(
            f"{name} is no module to train with data and a loss; use {', '.join(MODULES)}, "
            "hf:NAME, or a FILE.py:CALLABLE of (worker, device) that returns a gradwire.Replica"
        )


def _classify(module: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(module(batch["inputs"]).flatten(0, -2), batch["labels"])


def _shrink(module: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Heads differ in the labels that they take, but all have a first output."""
    first: Tensor = module(**batch)[0]
    return first.square().mean()


def _builtin_batch(name: str, size: int) -> dict[str, Tensor]:
    inputs = torch.randn(size, *_INPUTS.get(name, _IMAGE))
    return {
        "inputs": inputs,
        "labels": torch.randint(10, (size * (TOKENS if name == "transformer" else 1),)),
    }


def _hub_batch(module: Any, size: int) -> dict[str, Tensor]:
    config = module.config
    if module.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.randn(size, getattr(config, "num_channels", 3), *sides)}
    if module.main_input_name != "input_ids":
        raise UsageError(
            f"there is no synthetic {module.main_input_name}; give your own FILE.py:CALLABLE"
        )
    length = min(TOKENS, getattr(config, "max_position_embeddings", TOKENS + 2) - 2)
    tokens = torch.randint(module.get_input_embeddings().num_embeddings, (size, length))
    return {
        "input_ids": tokens,
        **({"decoder_input_ids": tokens} if config.is_encoder_decoder else {}),
    }


def make_replica(name: str, worker: int, index: int, batch: int, device: torch.device) -> Replica:
    """`index` is the device's number within its worker."""
    if not is_synthetic(name):
        replica = user_replica(name, worker, index)
        if not isinstance(replica, Replica):
            raise UsageError(f"{name} returned {type(replica).__name__}; return a gradwire.Replica")
        return replica
    torch.manual_seed(1000 * worker + index)
    module = (MODULES[name]() if name in MODULES else hub_module(name[3:])).to(device).train()
    drawn = [
        _builtin_batch(name, batch) if name in MODULES else _hub_batch(module, batch)
        for _ in range(_BATCHES)
    ]
    batches = [{key: each.to(device) for key, each in one.items()} for one in drawn]
    # So slow that the model never learns its few batches: tiny gradients compute more slowly.
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)
    return Replica(module, optimizer, batches, _classify if name in MODULES else _shrink)
