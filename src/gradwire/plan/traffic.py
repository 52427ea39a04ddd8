"""How many bytes a reduction has to move, as multiples of the tensor."""


def bus_factor(ranks: int) -> float:
    """What each rank sends at best: nccl-tests' busbw / algbw. The same holds for hosts."""
    return 2 * (ranks - 1) / ranks
