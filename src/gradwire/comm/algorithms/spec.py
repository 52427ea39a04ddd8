"""Names the all-reduce algorithms, and parses the spec that picks one by a tensor's length.

A spec is `RANGE(:LIMIT:RANGE)*`, where a range is `ALGORITHM[#SHARDS]`.
"""

import re
from dataclasses import dataclass

from gradwire.errors import UsageError

# The algorithms that take no account of which ranks share a host.
FLAT = ("native", "ring", "halving", "ps", "simple")
# The first of each pair runs inside each host, and the second between hosts.
PAIRS = ("native/ring", "native/halving", "native/ps", "ps/ps")
# `ps/ps` over the two halves of the ranks, wherever they are.
HIERARCHICAL = "hierarchical"

# The names that tf_cnn_benchmarks uses for the same algorithms.
_TF_CNN_NAMES = {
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
    """Names one all-reduce algorithm and its number of shards."""

    name: str
    # For `ps`, this is the number of servers, and None means all ranks. The other algorithms cut
    # the tensor into this many pieces and reduce one after another.
    shards: int | None = None

    def __str__(self) -> str:
        return self.name if self.shards is None else f"{self.name}#{self.shards}"


@dataclass(frozen=True)
class AlgorithmSpec:
    """Assigns an algorithm to each range of tensor lengths."""

    algorithms: tuple[Algorithm, ...]
    # The most elements that each algorithm takes. The last takes the rest.
    limits: tuple[int, ...]

    def pick(self, count: int) -> Algorithm:
        """Returns the algorithm for a tensor of `count` elements."""
        return self.algorithms[sum(count > limit for limit in self.limits)]

    def most_arrivals(self, ranks: int) -> float:
        """Returns a bound on a rank's receive buffers, in tensors, averaged over the ranks."""
        if any(algorithm.name == "ps" and algorithm.shards for algorithm in self.algorithms):
            return ranks - 1  # a single server may receive the tensor of every other rank
        return int(any(algorithm.name != "native" for algorithm in self.algorithms))

    def __str__(self) -> str:
        ranges = zip(self.algorithms, self.limits, strict=False)
        return "".join(f"{name}:{limit}:" for name, limit in ranges) + str(self.algorithms[-1])


def _parse_algorithm(field: str, ranks: int) -> Algorithm:
    """Parses `ALGORITHM[#SHARDS]`. The caller puts the field in front of an error's text."""
    given, mark, shards = field.partition("#")
    name = _TF_CNN_NAMES.get(given, given)
    if name not in (known := (*FLAT, *PAIRS, HIERARCHICAL)):
        raise UsageError(f"is not an algorithm; use {', '.join(known)}")
    if not mark:
        return Algorithm(name, 1 if given in ("pscpu", "psgpu") else None)
    if not re.fullmatch("[0-9]{1,9}", shards) or not 1 <= int(shards) <= ranks:
        raise UsageError(f"has a bad number of shards; use 1 to {ranks}, the number of ranks")
    return Algorithm(name, int(shards))


def _parse_limit(field: str, above: int) -> int:
    """Parses a number of elements, such as `64k`, which must be greater than `above`."""
    match = re.fullmatch("([0-9]{1,18})([kKMGT]?)", field)
    if not match:
        raise UsageError("is not a limit; write a number of elements, such as 2048, 64k or 1M")
    limit: int = int(match[1]) * 1024 ** _POWERS[match[2]]
    if limit <= above:
        raise UsageError(f"does not ascend; each limit must be above the last, here {above}")
    return limit


def parse_spec(text: str, ranks: int) -> AlgorithmSpec:
    """Parses a spec such as `ps:64k:ring`. Raises a UsageError that names the bad field."""
    fields = [field.strip() for field in text.split(":")]
    algorithms: list[Algorithm] = []
    limits: list[int] = []
    for position, field in enumerate(fields, start=1):
        try:
            if position % 2:
                algorithms.append(_parse_algorithm(field, ranks))
            elif position == len(fields):
                fix = "write ALGORITHM:LIMIT:ALGORITHM"
                raise UsageError(f"ends the spec, where a limit goes; {fix}")
            else:
                limits.append(_parse_limit(field, limits[-1] if limits else 0))
        except UsageError as error:
            where = f", field {position} of {text!r}," if len(fields) > 1 else ""
            raise UsageError(f"{field!r}{where} {error}") from None
    return AlgorithmSpec(tuple(algorithms), tuple(limits))
