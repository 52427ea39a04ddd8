"""Algorithms by name, and the spec that picks one by a tensor's length.

A spec is `RANGE(:LIMIT:RANGE)*`, where a range is `ALGORITHM[#SHARDS]`.
"""

import re
from dataclasses import dataclass

from gradwire.errors import UsageError

FLAT = ("native", "ring", "halving", "ps", "simple")
# Inside each host, and between hosts.
PAIRS = ("native/ring", "native/halving", "native/ps", "ps/ps")
# `ps/ps` over the two halves of the ranks, wherever they are.
HIERARCHICAL = "hierarchical"

# The names of tf_cnn_benchmarks.
_OLD_NAMES = {
    "xring": "ring",
    "pscpu": "ps",
    "psgpu": "ps",
    "nccl": "native",
    "collective": "native",
    "nccl/xring": "native/ring",
    "nccl/rechd": "native/halving",
    "nccl/pscpu": "native/ps",
    "pscpu/pscpu": "ps/ps",
}
_POWERS = {"": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4}


@dataclass(frozen=True)
class Algorithm:
    name: str
    # For `ps`, its servers, and all ranks if None. For the rest, pieces reduced in turn.
    shards: int | None = None

    def __str__(self) -> str:
        return self.name if self.shards is None else f"{self.name}#{self.shards}"


@dataclass(frozen=True)
class Spec:
    algorithms: tuple[Algorithm, ...]
    # The most elements that each algorithm takes. The last takes the rest.
    limits: tuple[int, ...]

    def pick(self, count: int) -> Algorithm:
        return self.algorithms[sum(count > limit for limit in self.limits)]

    def most_arrivals(self, ranks: int) -> float:
        """A bound on the room for incoming data, in tensors, on average over the ranks."""
        lone_server = any(each.name == "ps" and each.shards for each in self.algorithms)
        return ranks - 1 if lone_server else any(each.name != "native" for each in self.algorithms)

    def __str__(self) -> str:
        ranges = zip(self.algorithms, self.limits, strict=False)
        return "".join(f"{each}:{limit}:" for each, limit in ranges) + str(self.algorithms[-1])


def _algorithm(field: str, ranks: int) -> Algorithm:
    given, mark, shards = field.partition("#")
    name = _OLD_NAMES.get(given, given)
    if name not in (known := (*FLAT, *PAIRS, HIERARCHICAL)):
        raise UsageError(f"is not an algorithm; use {', '.join(known)}")
    if not mark:
        return Algorithm(name, 1 if given in ("pscpu", "psgpu") else None)
    if not re.fullmatch("[0-9]{1,9}", shards) or not 1 <= int(shards) <= ranks:
        raise UsageError(f"has a bad number of shards; use 1 to {ranks}, the number of ranks")
    return Algorithm(name, int(shards))


def _limit(field: str, above: int) -> int:
    match = re.fullmatch("([0-9]{1,18})([kKMGT]?)", field)
    if not match:
        raise UsageError("is not a limit; write a number of elements, such as 2048, 64k or 1M")
    limit: int = int(match[1]) * 1024 ** _POWERS[match[2]]
    if limit <= above:
        raise UsageError(f"does not ascend; each limit must be above the last, here {above}")
    return limit


def parse_spec(text: str, ranks: int) -> Spec:
    fields = [field.strip() for field in text.split(":")]
    algorithms: list[Algorithm] = []
    limits: list[int] = []
    for place, field in enumerate(fields, start=1):
        try:
            if place % 2:
                algorithms.append(_algorithm(field, ranks))
            elif place == len(fields):
                raise UsageError(
                    "ends the spec, where a limit goes; write ALGORITHM:LIMIT:ALGORITHM"
                )
            else:
                limits.append(_limit(field, limits[-1] if limits else 0))
        except UsageError as error:
            where = f", field {place} of {text!r}," if len(fields) > 1 else ""
            raise UsageError(f"{field!r}{where} {error}") from None
    return Spec(tuple(algorithms), tuple(limits))
