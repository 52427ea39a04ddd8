"""Lists, for each all-reduce algorithm, what one rank sends and receives in each step.

All hold for any number of ranks and any length. Every rank has the same number of steps, and a
message is sent and received in the same one. Each element is summed on one rank and copied to the
rest, so all get the same bits. Over all n ranks, each algorithm sends 2(n-1) times the tensor; they
differ in who sends it, and in how many steps.
"""

from typing import NamedTuple


class Message(NamedTuple):
    """Describes the elements `start:stop` of the tensor, on their way to or from `peer`."""

    peer: int
    start: int
    stop: int


class Step(NamedTuple):
    """Holds the messages that one rank has in flight at the same time."""

    sends: tuple[Message, ...] = ()
    # These are received and added to the tensor's elements, in this order.
    adds: tuple[Message, ...] = ()
    # These are received in place of the tensor's elements.
    overwrites: tuple[Message, ...] = ()


def cut(count: int, pieces: int, index: int) -> tuple[int, int]:
    """Returns the start and stop of piece `index`, of `count` elements cut into even `pieces`."""
    return count * index // pieces, count * (index + 1) // pieces


def ring(rank: int, size: int, count: int) -> list[Step]:
    """Returns the 2(n-1) steps of a ring all-reduce.

    Each piece goes round the ring once to be summed, and once more to be copied.
    """
    steps = []
    for hop in range(2 * (size - 1)):
        send = (Message((rank + 1) % size, *cut(count, size, (rank - hop) % size)),)
        receive = (Message((rank - 1) % size, *cut(count, size, (rank - hop - 1) % size)),)
        steps.append(Step(send, adds=receive) if hop < size - 1 else Step(send, overwrites=receive))
    return steps


def halving(rank: int, size: int, count: int) -> list[Step]:
    """Returns the steps of recursive halving and doubling: 2 log2(p) for p ranks.

    Pairs swap and sum halves of what they hold, and then gather the sums in the reverse order. p is
    the largest power of two within `size`. Each rank beyond it hands its tensor to one within it at
    the start, and receives the sum at the end.
    """
    rounds = size.bit_length() - 1
    power = 1 << rounds
    if rank >= power:
        whole = (Message(rank - power, 0, count),)
        return [Step(whole), *[Step()] * (2 * rounds), Step(overwrites=whole)]
    scatter, gather = [], []
    start, stop = 0, count
    for bit in reversed(range(rounds)):
        peer, middle = rank ^ (1 << bit), (start + stop) // 2
        low, high = Message(peer, start, middle), Message(peer, middle, stop)
        kept, given = (high, low) if rank > peer else (low, high)
        scatter.append(Step((given,), adds=(kept,)))
        gather.append(Step((kept,), overwrites=(given,)))
        _, start, stop = kept
    if power == size:
        return [*scatter, *reversed(gather)]
    extra_rank = (Message(rank + power, 0, count),) if rank + power < size else ()
    return [Step(adds=extra_rank), *scatter, *reversed(gather), Step(extra_rank)]


def parameter_server(rank: int, size: int, count: int, shards: int, first: int) -> list[Step]:
    """Returns the 2 steps in which rank `first + s` sums shard s, and then sends it to all."""
    pieces = [Message((first + s) % size, *cut(count, shards, s)) for s in range(shards)]
    theirs = tuple(piece for piece in pieces if piece.peer != rank)
    served = [piece for piece in pieces if piece.peer == rank]
    own = tuple(p._replace(peer=peer) for p in served for peer in range(size) if peer != rank)
    return [Step(theirs, adds=own), Step(own, overwrites=theirs)]


def tree_broadcast(rank: int, size: int, count: int, root: int) -> list[Step]:
    """Returns the log2(n) steps of a broadcast, in each of which the ranks that have it double."""
    steps = []
    position = (rank - root) % size
    for bit in range((size - 1).bit_length()):
        distance = 1 << bit
        if position < distance and position + distance < size:
            steps.append(Step((Message((rank + distance) % size, 0, count),)))
        elif distance <= position < 2 * distance:
            steps.append(Step(overwrites=(Message((rank - distance) % size, 0, count),)))
        else:
            steps.append(Step())
    return steps


def tree_reduce(rank: int, size: int, count: int, root: int) -> list[Step]:
    """Returns the log2(n) steps of a reduction onto `root`, which are a broadcast's in reverse."""
    steps = reversed(tree_broadcast(rank, size, count, root))
    return [Step(step.overwrites, adds=step.sends) for step in steps]


def steps_of(
    name: str, rank: int, size: int, count: int, shards: int | None = None, tensor_index: int = 0
) -> list[Step]:
    """Returns this rank's steps in the algorithm `name`, for a tensor of `count` elements.

    `tensor_index` makes the servers of `ps` rotate from one tensor to the next.
    """
    if name == "ps":
        return parameter_server(rank, size, count, shards or size, tensor_index * (shards or 1))
    if name == "simple":
        return parameter_server(rank, size, count, 1, 0)
    return {"ring": ring, "halving": halving}[name](rank, size, count)
