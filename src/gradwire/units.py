"""Parses and formats sizes, times, rates and dtypes, and builds small phrases for messages.

The parsers come first, then the formatters, then the helpers for text. MB is 10^6 bytes, and MiB is
2^20.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import groupby
from typing import Any

from gradwire.errors import UsageError

DTYPE_BYTES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
}
_DTYPE_ALIASES = {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}

_SIZE_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _SIZE_UNITS[f"{_letter}b"] = 1000**_power
    # A bare letter, as in 128M, is a binary unit, as it is in nccl-tests.
    _SIZE_UNITS[f"{_letter}ib"] = _SIZE_UNITS[_letter] = 1024**_power

_DURATION_UNITS = {"": 1.0, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_LONGEST_SECONDS = 7 * 86400

# The largest count that a result file can hold.
LARGEST_SIZE = 2**62
MOST_PARAMETERS = 10**15
# The most values that one flag's list may have.
LONGEST_LIST = 10_000

_QUANTITY = re.compile(r"([0-9]{1,24}(?:\.[0-9]{1,24})?(?:e[+-]?[0-9]{1,2})?|\.[0-9]+)\s*([a-z/]*)")


def _split_quantity(text: str) -> tuple[Decimal, str]:
    """Splits text into a number and its unit. Malformed text gets a unit that no table holds."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    return (Decimal(match[1]), match[2]) if match else (Decimal(0), "?")


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as `4096`, `64KiB` or `100MB`."""
    number, unit = _split_quantity(text)
    if unit not in _SIZE_UNITS:
        raise UsageError(f"{text!r} is not a size; write it like 4096, 64KiB, 16MiB or 100MB")
    size = number * _SIZE_UNITS[unit]
    if size > LARGEST_SIZE:
        raise UsageError(f"{text!r} is more than {LARGEST_SIZE:,} bytes; use a smaller size")
    if size != int(size):
        raise UsageError(f"{text!r} is not a whole number of bytes; write {int(size) + 1}")
    return int(size)


def _parse_list(text: str, parse: Callable[[str], int]) -> list[int]:
    """Returns the distinct values of a comma-separated list, in ascending order.

    `LOW..HIGH` doubles from LOW, and ends with HIGH.
    """
    sizes: set[int] = set()
    for part in text.split(","):
        first, dots, last = part.partition("..")
        size = parse(first)
        high = parse(last) if dots else size
        if size == 0:
            raise UsageError(f"{part.strip()!r} has a size of 0; the smallest is one element")
        if high < size:
            raise UsageError(f"{part.strip()!r} runs downward; write {last}..{first}")
        while size < high:
            sizes.add(size)
            size *= 2
        sizes.add(high)
        if len(sizes) > LONGEST_LIST:
            raise UsageError(f"the list has more than {LONGEST_LIST:,} values; give fewer")
    return sorted(sizes)


def parse_sizes(text: str) -> list[int]:
    return _parse_list(text, parse_size)


def _parse_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,12}", text.strip()):
        raise UsageError(f"{text!r} is not a whole number; write 128, 1,16,256 or 1..4096")
    return int(text)


def parse_counts(text: str) -> list[int]:
    return _parse_list(text, _parse_count)


def parse_duration(text: str) -> float:
    """Returns the seconds in a time such as `30`, `250ms` or `5m`."""
    number, unit = _split_quantity(text)
    seconds = float(number) * _DURATION_UNITS.get(unit, 0)
    if not 0 < seconds <= _LONGEST_SECONDS:
        raise UsageError(f"{text!r} is not a time above 0 and up to a week; write 30, 30s or 5m")
    return seconds


def parse_latency(text: str) -> float:
    """Returns the seconds in a latency such as `5us`. It may be 0, and is at most 10 s."""
    number, unit = _split_quantity(text)
    seconds = float(number) * _DURATION_UNITS.get(unit, 0)
    # A number without a unit is refused: it would mean seconds, which no latency is given in.
    if unit not in _DURATION_UNITS or seconds > 10 or (number and not unit):
        raise UsageError(f"{text!r} is not a latency; write it like 5us or 0.2ms")
    return seconds


def parse_percentage(text: str) -> float:
    """Returns the fraction in text such as `10%`."""
    number, unit = _split_quantity(text.strip().removesuffix("%"))
    if unit or not text.strip().endswith("%"):
        raise UsageError(f"{text!r} is not a percentage; write it like 10%")
    return float(number) / 100


def parse_parameters(text: str, what: str = "parameters") -> int:
    """Returns the number of parameters or tokens in text such as `7e9`, `7B` or `125M`."""
    number, unit = _split_quantity(text)
    count = number * {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}.get(unit, 0)
    if not 1 <= count <= MOST_PARAMETERS or count != int(count):
        raise UsageError(f"{text!r} is not a number of {what}; write it like 7e9, 7B or 125M")
    return int(count)


def parse_flops(text: str) -> float:
    """Returns the operations a second in text such as `989e12`, `989T` or `989 TFLOPS`."""
    number, unit = _split_quantity(text)
    prefix = re.sub(r"flop(?:s|/s)?$", "", unit)
    rate = float(number) * {"": 1, "g": 1e9, "t": 1e12, "p": 1e15}.get(prefix, 0)
    if not 1e6 <= rate <= 1e21:
        raise UsageError(f"{text!r} is not a device's FLOP/s; write it like 989e12 or 989TFLOPS")
    return rate


def parse_share(text: str) -> float:
    """Returns the share in text such as `40%` or `0.4`."""
    number, unit = _split_quantity(text.strip().removesuffix("%"))
    share = float(number) / (100 if text.strip().endswith("%") else 1)
    if unit or not 1e-4 <= share <= 1:
        raise UsageError(f"{text!r} is not a share of the whole; write it like 40% or 0.4")
    return share


def parse_rate(text: str) -> float:
    """Returns the bytes a second in a link's rate, such as `10gbit`, `25Gbps` or `8x400gbit`.

    It refuses `10gb`, which is ambiguous.
    """
    ports, _, port_rate = text.lower().rpartition("x")
    number, unit = _split_quantity(port_rate)
    match = re.fullmatch("([kmgt])(?:bit|bit/s|bps)", unit)
    rate = float(number) * 1000 ** ("kmgt".index(match[1]) + 1) / 8 if match else 0
    if not re.fullmatch("[1-9][0-9]{0,3}|", ports) or not 1e3 <= rate <= 1e14:
        raise UsageError(
            f"{text!r} is not a link's rate; write it like 200mbit, 10gbit or 8x400gbit"
        )
    return rate * int(ports or 1)


def link_ports(text: str) -> int:
    """Returns the number of ports, such as 8 for `8x400gbit`, in text that `parse_rate` accepts."""
    match = re.match("([0-9]+)x", text.lower())
    return int(match[1]) if match else 1


def parse_dtype(text: str) -> str:
    """Returns torch's name for a dtype, which may be written like `bf16` or `torch.int32`."""
    name = text.strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in DTYPE_BYTES:
        raise UsageError(f"{text!r} is not a supported type; use {', '.join(DTYPE_BYTES)}")
    return name


def format_rate(rate: float) -> str:
    """Formats bytes a second as Gbit/s or Mbit/s, the units that links are sold by."""
    bits = rate * 8
    return f"{figures(bits / 1e9)} Gbit/s" if bits >= 1e9 else f"{figures(bits / 1e6)} Mbit/s"


def format_gigabytes(rate: float) -> str:
    """Formats bytes a second as a number of GB/s, without that unit."""
    return figures(rate / 1e9) if rate >= 1e7 else f"{rate / 1e9:.4f}"


def figures(value: float) -> str:
    """Formats a number with at least three significant figures, and never with an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"


def format_size(size: int) -> str:
    """Formats bytes in a binary unit if that gives them exactly, and in a decimal one otherwise."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size % scale == 0 and 0 < size // scale < 1024:
            return f"{size // scale} {unit}"
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{Decimal(size) / scale:,.1f} {unit}"
    return f"{size} B"


def time_unit(seconds: float) -> tuple[str, float]:
    """Returns the unit that suits a time, and that unit's length in seconds."""
    if seconds >= 1:
        return "s", 1.0
    return ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)


def format_seconds(seconds: float) -> str:
    unit, scale = time_unit(seconds)
    return f"{figures(seconds / scale)} {unit}"


def times(ratio: float) -> str:
    """Formats a ratio, as in `1.25x`."""
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:,.1f}x"


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun in the singular or plural, as in `3 ranks`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(names: list[str]) -> str:
    """Joins names as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def printable(text: str) -> str:
    """Returns `text` with control characters and lone surrogates written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of JSON-like data, with `change` applied to every string and key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, list | tuple) else value


def spans_text(numbers: list[int]) -> str:
    """Formats ascending numbers as ranges, as in `0-3,8`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def name_ranks(ranks: Sequence[int]) -> str:
    """Names ranks briefly, as in `rank 1` or `ranks 0-3,8`, and cuts a very long list short."""
    spans = spans_text(sorted(ranks)).split(",")
    return f"rank{'s' * (len(ranks) > 1)} {','.join(spans[:12])}{' and more' * (len(spans) > 12)}"


def ranks_text(ranks: list[int]) -> str:
    """Names up to eight ranks, as in `rank 1, rank 3`, and counts the rest."""
    shown = ", ".join(f"rank {rank}" for rank in ranks[:8])
    return shown + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
