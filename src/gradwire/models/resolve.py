"""What `--model` means."""

import difflib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from gradwire.errors import UsageError
from gradwire.models.builtin import MODULES
from gradwire.models.files import json_shapes, safetensors_shapes
from gradwire.models.hub import hub_shapes
from gradwire.models.shapes import Shapes, shapes_of
from gradwire.models.tfcnn import tfcnn_names, tfcnn_shapes
from gradwire.models.user import user_shapes
from gradwire.system.files import user_path


def _unknown(name: str) -> UsageError:
    if name.endswith(".py"):
        return UsageError(f"name the function that builds the model too: {name}:FUNCTION")
    if Path(name).suffix in (".pt", ".pth", ".bin", ".ckpt"):
        return UsageError(f"{name} is a pickle, which could run code; save it as .safetensors")
    close = partial(difflib.get_close_matches, name.lower())
    guesses = close(MODULES) or close(tfcnn_names())
    guess = f"hf:{name}" if "/" in name else next(iter(guesses), "")
    return UsageError(
        f"there is no model {name!r}{f' (did you mean {guess}?)' if guess else ''}; use "
        f"{', '.join(MODULES)}, tfcnn:NAME, hf:NAME, FILE.safetensors, FILE.json "
        "or FILE.py:CALLABLE"
    )


def _find(name: str) -> Shapes:
    scheme, colon, rest = name.partition(":")
    if name in MODULES:
        with torch.device("meta"):
            return replace(shapes_of(MODULES[name]()), trainable=True)
    if colon and scheme == "tfcnn":
        return tfcnn_shapes(rest)
    if colon and scheme == "hf":
        return replace(hub_shapes(rest), trainable=True)
    if name.lower().endswith(".safetensors"):
        return safetensors_shapes(user_path(name))
    if name.lower().endswith(".json"):
        return json_shapes(user_path(name))
    if colon:
        return user_shapes(name)
    if name in tfcnn_names():
        return tfcnn_shapes(name)
    raise _unknown(name)


def load_shapes(name: str) -> Shapes:
    shapes = _find(name)
    if not any(shapes.counts):
        raise UsageError(f"{name} has no trainable elements; name a model that has some")
    return shapes
