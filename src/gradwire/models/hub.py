"""Builds a Hugging Face model from its config alone, without downloading its weights."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from gradwire.errors import UnavailableError, UsageError
from gradwire.models.shapes import Shapes, module_shapes
from gradwire.system.files import user_path
from gradwire.system.imports import one_line


@contextlib.contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Hides warnings and log messages, whose advice on tokens and attention is irrelevant here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _untie_head(model: Any, name: str) -> Any:
    """Gives the output layer a weight of its own if the config file says that it is untied.

    The T5 family ties its head whatever the file says, and unties it only when it loads weights.
    """
    untied = model.config.get_config_dict(name)[0].get("tie_word_embeddings") is False
    head = model.get_output_embeddings() if untied else None
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    return model


@_suppress_warnings()
def _build(name: str, device: str = "meta") -> tuple[torch.nn.Module, list[str]]:
    """Returns the model that a config describes, and notes for the user on how it is timed."""
    import transformers

    if user_path(name).exists():
        name = str(user_path(name))
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    # A config can name an attention kernel on the hub, which would be fetched and run.
    config._attn_implementation = "eager"
    architecture = (config.architectures or [""])[0]
    model = getattr(transformers, architecture, None)
    notes = []
    if getattr(config, "quantization_config", None):
        notes.append("The model is quantised; it is timed with every weight trainable.")
    with torch.device(device):
        if isinstance(model, type) and issubclass(model, transformers.PreTrainedModel):
            return _untie_head(model(config), name), notes
        notes.append("The config names no architecture that transformers has, so no head is timed.")
        return transformers.AutoModel.from_config(config, trust_remote_code=False), notes


def hub_module(name: str) -> torch.nn.Module:
    """Returns the model on the CPU with random weights. `hub_shapes` must have accepted `name`."""
    return _build(name, "cpu")[0].float()


def hub_shapes(name: str) -> Shapes:
    """Returns the shapes of a model on the hub or in a folder, built on the meta device."""
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("hf: models need transformers; install gradwire's extra 'hf'")
    local = user_path(name)
    if local.is_dir() and not (local / "config.json").is_file():
        raise UsageError(f"{name} has no config.json; name the folder that holds the model's")
    if not local.exists() and (not name or name.startswith((".", "/", "~"))):
        raise UsageError(f"there is no folder {name!r}; give hf:FOLDER or hf:OWNER/NAME")
    try:
        module, notes = _build(name)
    except Exception as error:  # the hub, the parser and each model raise kinds of their own
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"hf:{name} needs code from its repository, which gradwire never runs; "
                "give its .safetensors file, or build it in your own file.py:callable"
            ) from None
        raise UsageError(
            f"cannot build hf:{name} ({one_line(error)}); check the name, your access and "
            "the version of transformers, or give a folder with its config.json"
        ) from None
    # The dtype is left out: a config gives that of the saved weights, not that of the gradients.
    return Shapes(module_shapes(module).tensors, notes=tuple(notes))
