"""Finds the model that `--model` names, and returns its shapes."""

import difflib
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.models.files import json_shapes, safetensors_shapes
from gradwire.models.shapes import Shapes, module_shapes
from gradwire.models.tfcnn import tfcnn_names, tfcnn_shapes
from gradwire.system.files import user_path
from gradwire.system.imports import freeze_gc
from gradwire.units import MOST_PARAMETERS


def _unknown_model_error(name: str, built_in: list[str]) -> UsageError:
    """Returns the error for a name that matches no model, with a guess at what was meant."""
    if name.endswith(".py"):
        return UsageError(f"name the function that builds the model too: {name}:FUNCTION")
    if Path(name).suffix in (".pt", ".pth", ".bin", ".ckpt"):
        return UsageError(f"{name} is a pickle, which could run code; save it as .safetensors")
    close_matches = partial(difflib.get_close_matches, name.lower())
    guesses = close_matches(built_in) or close_matches(tfcnn_names())
    guess = f"hf:{name}" if "/" in name else next(iter(guesses), "")
    return UsageError(
        f"there is no model {name!r}{f' (did you mean {guess}?)' if guess else ''}; use "
        f"{', '.join(built_in)}, tfcnn:NAME, hf:NAME, FILE.safetensors, FILE.json "
        "or FILE.py:CALLABLE"
    )


def _build_shapes(name: str, ranks: int) -> Shapes:
    """Returns the shapes of a model that has to be built, for which torch is loaded."""
    with freeze_gc():
        import torch

        from gradwire.models.builtin import MODULES
        from gradwire.models.hub import hub_shapes
        from gradwire.models.user import user_shapes

    if name in MODULES:
        with torch.device("meta"):
            return replace(module_shapes(MODULES[name]()), trainable=True)
    if name.startswith("hf:"):
        return replace(hub_shapes(name.removeprefix("hf:")), trainable=True)
    if ":" in name:
        return user_shapes(name, ranks)
    if name in tfcnn_names():
        return tfcnn_shapes(name)
    raise _unknown_model_error(name, [*MODULES])


def _find_shapes(name: str, ranks: int) -> Shapes:
    """Reads the shapes from a table or a file if `name` allows, and otherwise builds the model."""
    if name.startswith("tfcnn:"):
        return tfcnn_shapes(name.removeprefix("tfcnn:"))
    if name.startswith("hf:") or not name.lower().endswith((".safetensors", ".json")):
        return _build_shapes(name, ranks)
    read = json_shapes if name.lower().endswith(".json") else safetensors_shapes
    return read(user_path(name))


def load_shapes(name: str, ranks: int = 1) -> Shapes:
    """Returns the shapes of the trainable tensors of the model that `--model` names."""
    try:
        shapes = _find_shapes(name, ranks)
    except OSError as error:
        if error.filename is None:
            raise
        raise UsageError(
            f"cannot read {error.filename}: {error.strerror}; check the path and its permissions"
        ) from None
    if sum(shapes.counts) > MOST_PARAMETERS:
        raise UsageError(
            f"{name} is too large, with more than {MOST_PARAMETERS:.0e} elements; check its shapes"
        )
    if not any(shapes.counts):
        raise UsageError(f"{name} has no trainable elements; name a model that has some")
    return shapes
