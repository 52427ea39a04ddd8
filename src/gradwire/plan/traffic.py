"""How many bytes a reduction has to move."""


def bus_factor(ranks: int) -> float:
    """What each rank sends per byte of an all-reduce, at best: nccl-tests' busbw / algbw."""
    return 2 * (ranks - 1) / ranks
