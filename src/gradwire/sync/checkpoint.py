"""The checkpoint format: one safetensors file, whose metadata holds the tree around the tensors.

Reading one runs no code. What a release wrote must load in every later one.
"""

import json
from collections import Counter
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from gradwire.errors import UsageError
from gradwire.system.files import check_format

FORMAT = 1
PARTS = ("steps", "module", "versions", "outside", "optimizer", "scheduler", "ranks")
OWN_PARTS = ("random", "data", "extra")
_KEY = "gradwire"
_MAPPINGS: dict[str, Any] = {"dict": dict, "counter": lambda pairs: Counter(dict(pairs))}


def _flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON has no tuples and only text for keys, so every container says what it is."""
    if isinstance(value, Tensor):
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        tensors[name] = value.detach().cpu().contiguous().clone()  # tied weights may not share
        return {"tensor": name}
    if isinstance(value, dict):
        pairs = [
            [_flatten(key, path, tensors), _flatten(each, f"{path}.{key}".lstrip("."), tensors)]
            for key, each in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [_flatten(each, f"{path}.{i}", tensors) for i, each in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise UsageError(
        f"a checkpoint cannot hold the {type(value).__name__} at {path} without pickling it; "
        "keep state to tensors, numbers, text, lists and dicts"
    )


def _rebuild(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_rebuild(each, tensors) for each in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    items = _rebuild(content, tensors)
    return tuple(items) if kind == "tuple" else _MAPPINGS[kind](items)


def encode(state: dict[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}
    head = {"format": FORMAT, "state": _flatten(state, "", tensors)}
    return safetensors.torch.save(tensors, {_KEY: json.dumps(head)})


def decode(data: bytes, name: str, parts: tuple[str, ...] = PARTS) -> dict[str, Any]:
    fix = "give a file that save_checkpoint wrote"
    try:
        tensors = safetensors.torch.load(data)
        # The library reads metadata only from a path, and the ranks need not share a disk.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        head = json.loads(header.get("__metadata__", {}).get(_KEY, "{}"))
        check_format(head.get("format"), FORMAT, name, "checkpoint", fix)
        state = _rebuild(head["state"], tensors)
        return {key: state[key] for key in parts}
    except UsageError:
        raise
    except Exception as error:  # the library and a damaged tree raise all kinds
        raise UsageError(f"{name} is damaged or no checkpoint ({error}); {fix}") from None
