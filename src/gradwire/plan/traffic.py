"""How many bytes a reduction has to move, as multiples of the tensor."""


def bus_factor(ranks: int) -> float:
    """What each rank sends at best: nccl-tests' busbw / algbw. The same holds for hosts."""
    return 2 * (ranks - 1) / ranks


def busiest_factor(algorithm: str, ranks: int, shards: int | None = None) -> float:
    """What the rank that sends most does."""
    if algorithm == "ring":
        return bus_factor(ranks)
    if algorithm == "halving":
        power = 1 << (ranks.bit_length() - 1)
        return bus_factor(power) + (power < ranks)
    share = 1 / (1 if algorithm == "simple" else shards or ranks)
    return (1 - share) + (ranks - 1) * share
