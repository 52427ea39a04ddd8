"""Shapes from a safetensors header, a safetensors index, or a JSON list."""

import math
import re
import reprlib
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from gradwire.errors import UsageError
from gradwire.models.shapes import Shapes, numbered
from gradwire.system.files import read_json
from gradwire.units import MOST_PARAMETERS

_LIST_FIX = "write a list of shapes, such as [[256, 784], [256]]"
# The index of a model with a trillion parameters has about 200,000 tensors in 20 MB.
_LARGEST_FILE = 64 * 2**20
_MOST_TENSORS = 10**6
_MOST_DIMENSIONS = 64
_STATISTICS = ("running_mean", "running_var")

# By name: a tensor's shape, and its type as safetensors spells it.
_Header = dict[str, tuple[tuple[int, ...], str]]


def _header(path: Path) -> _Header:
    try:
        # safetensors reports a missing file whatever kept it from opening one.
        path.open("rb").close()
    except (FileNotFoundError, ValueError):  # an index may hold a name that no file can have
        raise UsageError(f"there is no file {path}; check the path, or download it") from None
    try:
        # The file is mapped, not read: no weight is touched.
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"cannot read {path} as safetensors ({error}); if it was cut short or is a "
            "Git LFS pointer, download it again"
        ) from None


def _layer_order(name: str) -> list[str | int]:
    """Puts layer 10 after layer 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]{1,18})", name))]


def _trainable(header: _Header) -> Shapes:
    tensors = {
        name: header[name][0]
        for name in sorted(header, key=_layer_order)
        if header[name][1].startswith(("F", "BF")) and not name.endswith(_STATISTICS)
    }
    note = (
        "A weights file does not say what is trained, nor in which order: "
        "its floating-point tensors are timed in the order of their names"
    )
    if left_out := len(header) - len(tensors):
        note += f", less {left_out} integer or running-statistics tensors"
    return Shapes(tensors, notes=(note + ".",))


def safetensors_shapes(path: Path) -> Shapes:
    return _trainable(_header(path))


def _index_shapes(path: Path, weight_map: object) -> Shapes:
    try:
        files = msgspec.convert(weight_map, dict[str, str])
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} has a broken weight_map ({error}); download it again") from None
    headers = {name: _header(path.parent / name) for name in set(files.values())}
    for tensor, name in files.items():
        if tensor not in headers[name]:
            raise UsageError(f"{path} puts {tensor} in {name}, which lacks it; download both again")
    return _trainable({tensor: headers[name][tensor] for tensor, name in files.items()})


def _shape(path: Path, index: int, entry: object) -> list[int]:
    sizes = entry if isinstance(entry, list) else [-1]
    if not all(type(size) in (int, float) and size >= 0 and size % 1 == 0 for size in sizes):
        raise UsageError(f"entry {index + 1} of {path} is {reprlib.repr(entry)}; {_LIST_FIX}")
    # In this order, so that no product of very many or very long numbers is computed.
    if (
        len(sizes) > _MOST_DIMENSIONS
        or max(sizes, default=0) > MOST_PARAMETERS
        or math.prod(sizes) > MOST_PARAMETERS
    ):
        raise UsageError(
            f"the shape in entry {index + 1} of {path} is too large; give at most "
            f"{_MOST_DIMENSIONS} dimensions and {MOST_PARAMETERS:.0e} elements"
        )
    return [int(size) for size in sizes]


def json_shapes(path: Path) -> Shapes:
    content = read_json(path, _LIST_FIX, _LARGEST_FILE)
    if isinstance(content, list):
        if len(content) > _MOST_TENSORS:
            raise UsageError(f"{path} has more than {_MOST_TENSORS:,} shapes; give fewer")
        return numbered([_shape(path, index, entry) for index, entry in enumerate(content)])
    if isinstance(content, dict) and "weight_map" in content:
        return _index_shapes(path, content["weight_map"])
    if isinstance(content, dict) and "model_type" in content:
        raise UsageError(f"{path} is a Hugging Face config; use --model hf:{path.parent}")
    raise UsageError(f"{path} is neither a list nor a safetensors index; {_LIST_FIX}")
