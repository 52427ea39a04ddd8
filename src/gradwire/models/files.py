"""Reads a model's shapes from a safetensors header, a safetensors index, or a JSON list."""

import math
import re
import reprlib
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open

from gradwire.errors import UsageError
from gradwire.models.shapes import Shapes, numbered_shapes
from gradwire.system.files import read_json
from gradwire.units import MOST_PARAMETERS

_LIST_FIX = "write a list of shapes, such as [[256, 784], [256]]"
# The index of a model with a trillion parameters has about 200,000 tensors in 20 MB.
_MAX_FILE_BYTES = 64 * 2**20
_MAX_TENSORS = 10**6
_MAX_DIMENSIONS = 64
_STATISTICS = ("running_mean", "running_var")

# Maps a tensor's name to its shape, and to its dtype as safetensors spells it.
_Header = dict[str, tuple[tuple[int, ...], str]]


def _read_header(path: Path) -> _Header:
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
    """Returns a sort key that compares the numbers in a name, so that layer 10 follows layer 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]{1,18})", name))]


def _trainable_shapes(header: _Header) -> Shapes:
    """Returns the shapes of the floating-point tensors, other than running statistics."""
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
    return _trainable_shapes(_read_header(path))


def _index_shapes(path: Path, weight_map: object) -> Shapes:
    """Returns the shapes in all the files that the `weight_map` of a safetensors index names."""
    try:
        files = msgspec.convert(weight_map, dict[str, str])
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} has a broken weight_map ({error}); download it again") from None
    headers = {name: _read_header(path.parent / name) for name in set(files.values())}
    for tensor, name in files.items():
        if tensor not in headers[name]:
            raise UsageError(f"{path} puts {tensor} in {name}, which lacks it; download both again")
    return _trainable_shapes({tensor: headers[name][tensor] for tensor, name in files.items()})


def _parse_shape(path: Path, index: int, entry: object) -> list[int]:
    """Returns one entry of a JSON list as a shape. Raises a UsageError if it is not one."""
    sizes = entry if isinstance(entry, list) else [-1]
    if not all(type(size) in (int, float) and size >= 0 and size % 1 == 0 for size in sizes):
        raise UsageError(f"entry {index + 1} of {path} is {reprlib.repr(entry)}; {_LIST_FIX}")
    # The product is checked last, so that it is never one of very many or very long numbers.
    if (
        len(sizes) > _MAX_DIMENSIONS
        or max(sizes, default=0) > MOST_PARAMETERS
        or math.prod(sizes) > MOST_PARAMETERS
    ):
        raise UsageError(
            f"the shape in entry {index + 1} of {path} is too large; give at most "
            f"{_MAX_DIMENSIONS} dimensions and {MOST_PARAMETERS:.0e} elements"
        )
    return [int(size) for size in sizes]


def json_shapes(path: Path) -> Shapes:
    """Returns the shapes in a JSON file, which is a list of shapes or a safetensors index."""
    content = read_json(path, _LIST_FIX, _MAX_FILE_BYTES)
    if isinstance(content, list):
        if len(content) > _MAX_TENSORS:
            raise UsageError(f"{path} has more than {_MAX_TENSORS:,} shapes; give fewer")
        return numbered_shapes([_parse_shape(path, i, entry) for i, entry in enumerate(content)])
    if isinstance(content, dict) and "weight_map" in content:
        return _index_shapes(path, content["weight_map"])
    if isinstance(content, dict) and "model_type" in content:
        raise UsageError(f"{path} is a Hugging Face config; use --model hf:{path.parent}")
    raise UsageError(f"{path} is neither a list nor a safetensors index; {_LIST_FIX}")
