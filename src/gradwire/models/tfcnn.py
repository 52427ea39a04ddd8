"""Looks up the shapes of the trainable variables of tf_cnn_benchmarks' models."""

import json
from importlib import resources

from gradwire.errors import UsageError
from gradwire.models.shapes import Shapes, numbered_shapes


def _table() -> dict[str, list[list[int]]]:
    """Returns each model's shapes, under both `dataset/model` and `model` alone.

    Where both datasets have a model of that name, the short name means ImageNet's.
    """
    full = json.loads((resources.files("gradwire.models") / "tfcnn.json").read_bytes())
    short = {name.partition("/")[2]: full[name] for name in sorted(full)}
    return {**full, **short}


def tfcnn_names() -> list[str]:
    return sorted(name for name in _table() if "/" not in name)


def tfcnn_shapes(name: str) -> Shapes:
    table = _table()
    if name not in table:
        raise UsageError(
            f"there is no model tfcnn:{name}; the names are {', '.join(tfcnn_names())}, "
            "after imagenet/ or cifar10/ where it matters"
        )
    return numbered_shapes(table[name])
