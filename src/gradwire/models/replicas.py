"""Builds what `--model` trains: the user's own replica, or a known model on synthetic data."""

from typing import Any

import torch
from torch import Tensor, nn

from gradwire.errors import UsageError
from gradwire.models.builtin import MODULES
from gradwire.models.hub import hub_module
from gradwire.models.user import user_replica
from gradwire.training.replica import Replica, check_device

TOKENS = 128
_INPUTS = {"mlp": (784,), "mlp-small": (784,)}
_IMAGE = (3, 224, 224)
# This many batches are generated in advance, so that generating them is not timed.
_BATCHES = 4


def is_synthetic(name: str) -> bool:
    """Returns whether the model trains on generated data, as built-in and `hf:` models do."""
    return name in MODULES or name.startswith("hf:")


def check_trainable(name: str, trainable: bool) -> None:
    """Raises a UsageError unless `trainable`, which is the field of the model's `Shapes`."""
    if not trainable:
        raise UsageError(
            f"{name} is no module to train with data and a loss; use {', '.join(MODULES)}, "
            "hf:NAME, or a FILE.py:CALLABLE of (worker, device) that returns a gradwire.Replica"
        )


def _cross_entropy_loss(module: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return nn.functional.cross_entropy(module(batch["inputs"]).flatten(0, -2), batch["labels"])


def _mean_square_loss(module: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """Returns the mean square of the first output, as a loss for any Hugging Face model.

    Heads differ in the labels that they take, but all have a first output.
    """
    first: Tensor = module(**batch)[0]
    return first.square().mean()


def _builtin_batch(name: str, size: int, seq_len: int | None) -> dict[str, Tensor]:
    if name == "transformer":
        inputs = torch.randn(size, seq_len or TOKENS, 512)
    else:
        inputs = torch.randn(size, *_INPUTS.get(name, _IMAGE))
    rows = size * (inputs.shape[1] if name == "transformer" else 1)
    return {"inputs": inputs, "labels": torch.randint(10, (rows,))}


def _hub_batch(module: Any, size: int, seq_len: int | None) -> dict[str, Tensor]:
    """Returns a batch of random images or tokens, whichever the Hugging Face model takes."""
    config = module.config
    if module.main_input_name == "pixel_values" and not config.is_encoder_decoder:
        if seq_len:
            raise UsageError("this model takes images, and no tokens; leave out --seq-len")
        side = getattr(config, "image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        return {"pixel_values": torch.randn(size, getattr(config, "num_channels", 3), *sides)}
    if module.main_input_name != "input_ids":
        raise UsageError(
            f"there is no synthetic {module.main_input_name}; give your own FILE.py:CALLABLE"
        )
    most = getattr(config, "max_position_embeddings", None)
    if seq_len and most and seq_len > most:
        raise UsageError(f"this model has {most:,} positions; give a --seq-len of at most that")
    # Some models keep their first two positions for padding.
    length = seq_len or min(TOKENS, (most or TOKENS + 2) - 2)
    tokens = torch.randint(module.get_input_embeddings().num_embeddings, (size, length))
    if config.is_encoder_decoder:
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens}


def make_replica(
    name: str,
    worker: int,
    index: int,
    batch: int,
    device: torch.device,
    seq_len: int | None = None,
    dtype: str | None = None,
) -> Replica:
    """Returns the module, optimizer, batches and loss that one device trains.

    `index` is the device's number within its worker. The last two are for synthetic data.
    """
    if not is_synthetic(name):
        replica = user_replica(name, worker, index)
        if not isinstance(replica, Replica):
            raise UsageError(f"{name} returned {type(replica).__name__}; return a gradwire.Replica")
        check_device(replica, device)
        return replica
    torch.manual_seed(1000 * worker + index)
    module = MODULES[name]() if name in MODULES else hub_module(name.removeprefix("hf:"))
    floats = getattr(torch, dtype) if dtype else None
    module.to(device, floats).train()
    drawn = [
        _builtin_batch(name, batch, seq_len)
        if name in MODULES
        else _hub_batch(module, batch, seq_len)
        for _ in range(_BATCHES)
    ]
    batches = [
        {key: t.to(device, floats if t.is_floating_point() else None) for key, t in inputs.items()}
        for inputs in drawn
    ]
    # The learning rate is so low that the model never fits its few batches, since tiny gradients
    # are slower to compute.
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)
    loss = _cross_entropy_loss if name in MODULES else _mean_square_loss
    return Replica(module, optimizer, batches, loss)
