"""Describes the wire types, in which gradients can be sent with fewer bits than they have."""

from gradwire.errors import UsageError
from gradwire.units import parse_dtype

# How many values of a quantised tensor share one float32 scale.
BLOCK = 256
QUANTIZED_BITS = {"int8": 8, "int4": 4}
# The bytes that one value takes on the wire, with its share of the scale.
WIRE_BYTES = {
    "float16": 2,
    "bfloat16": 2,
    **{name: bits / 8 + 4 / BLOCK for name, bits in QUANTIZED_BITS.items()},
}


def parse_wire_type(text: str) -> str:
    """Returns the name of a wire type, which may be written like `bf16` or `torch.int8`."""
    name = text.strip().lower().removeprefix("torch.")
    try:
        name = name if name in WIRE_BYTES else parse_dtype(text)
    except UsageError:
        name = repr(text)
    if name not in WIRE_BYTES:
        raise UsageError(f"gradients cannot be sent as {name}; use {', '.join(WIRE_BYTES)}")
    return name


def wire_bytes(wire: str | None, element_bytes: int) -> float:
    """Returns the bytes that an element takes on the wire. A wire type never widens it."""
    return min(WIRE_BYTES.get(wire or "", element_bytes), element_bytes)
