"""Translates the names that torch's profiler and flight recorder give to operations and types."""

import re

# Each is found in a name from which all but letters are removed, such as `_allgather_base_`.
_OPERATIONS = {
    "barrier": "barrier",
    "reducescatter": "reduce_scatter",
    "allreduce": "allreduce",
    "allgather": "allgather",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
    "send": "send",
    "recv": "recv",
}
_ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "byte", "char", "signed char", "unsigned char"), 1),
    **dict.fromkeys(("half", "bfloat16", "short", "short int", "uint16", "short unsigned int"), 2),
    **dict.fromkeys(("float", "int", "uint32", "unsigned int", "complexhalf"), 4),
    **dict.fromkeys(("double", "long", "long int", "long long", "__int64", "uint64"), 8),
    **dict.fromkeys(("complexfloat", "complex<float>", "long unsigned int"), 8),
    **dict.fromkeys(("complexdouble", "complex<double>"), 16),
}


def operation_in(name: str) -> str:
    """Returns the collective that a name such as `nccl:all_reduce` has in it, or ""."""
    letters = re.sub("[^a-z]", "", name.lower())
    return next((op for word, op in _OPERATIONS.items() if word in letters), "")


def element_bytes(dtype: object) -> int:
    """Returns the bytes of a type such as `BFloat16` or `long int`, or 0 if it is no such type."""
    name = str(dtype).lower().rpartition("c10::")[2]
    return 1 if name.startswith("float8") else _ELEMENT_BYTES.get(name, 0)
