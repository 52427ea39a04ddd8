"""The all-reduce algorithms, as data: what one rank sends and receives in each step.

All hold for any number of ranks and any length. Every rank has the same number of steps, and a
message is sent and received in the same one. Each element is summed on one rank and copied to
the rest, so all get the same bits. Over all ranks each sends 2(n-1) times the tensor; they differ
in who sends it, and in how many steps.
"""

from typing import NamedTuple


class Move(NamedTuple):
    peer: int
    start: int
    stop: int


class Step(NamedTuple):
    sends: tuple[Move, ...] = ()
    # Received and added to what is there, in this order.
    adds: tuple[Move, ...] = ()
    # Received in place of what is there.
    takes: tuple[Move, ...] = ()


def cut(count: int, pieces: int, index: int) -> tuple[int, int]:
    """The start and stop of one of `pieces` nearly equal pieces."""
    return count * index // pieces, count * (index + 1) // pieces


def ring(rank: int, size: int, count: int) -> list[Step]:
    """Each piece goes round once to be summed, and once more to be copied: 2(n-1) steps."""
    steps = []
    for hop in range(2 * (size - 1)):
        send = (Move((rank + 1) % size, *cut(count, size, (rank - hop) % size)),)
        receive = (Move((rank - 1) % size, *cut(count, size, (rank - hop - 1) % size)),)
        steps.append(Step(send, adds=receive) if hop < size - 1 else Step(send, takes=receive))
    return steps


def halving(rank: int, size: int, count: int) -> list[Step]:
    """Pairs swap halves of what they hold, then undo it: 2 log2(p) steps for p ranks.

    p is the largest power of two. Each rank beyond it hands its tensor to one within at the
    start, and takes the sum at the end.
    """
    rounds = size.bit_length() - 1
    power = 1 << rounds
    if rank >= power:
        whole = (Move(rank - power, 0, count),)
        return [Step(whole), *[Step()] * (2 * rounds), Step(takes=whole)]
    down, up = [], []
    start, stop = 0, count
    for bit in reversed(range(rounds)):
        peer, middle = rank ^ (1 << bit), (start + stop) // 2
        low, high = Move(peer, start, middle), Move(peer, middle, stop)
        kept, given = (high, low) if rank > peer else (low, high)
        down.append(Step((given,), adds=(kept,)))
        up.append(Step((kept,), takes=(given,)))
        _, start, stop = kept
    if power == size:
        return [*down, *reversed(up)]
    guest = (Move(rank + power, 0, count),) if rank + power < size else ()
    return [Step(adds=guest), *down, *reversed(up), Step(guest)]


def servers(rank: int, size: int, count: int, shards: int, first: int) -> list[Step]:
    """Shard s is summed by rank `first + s` and fetched by all: 2 steps."""
    pieces = [Move((first + shard) % size, *cut(count, shards, shard)) for shard in range(shards)]
    theirs = tuple(piece for piece in pieces if piece.peer != rank)
    own = tuple(
        piece._replace(peer=peer)
        for piece in pieces
        if piece.peer == rank
        for peer in range(size)
        if peer != rank
    )
    return [Step(theirs, adds=own), Step(own, takes=theirs)]


def tree(rank: int, size: int, count: int, root: int) -> list[Step]:
    """A broadcast in which those who have the tensor double with each of log2(n) steps."""
    steps = []
    place = (rank - root) % size
    for bit in range((size - 1).bit_length()):
        reach = 1 << bit
        if place < reach and place + reach < size:
            steps.append(Step((Move((rank + reach) % size, 0, count),)))
        elif reach <= place < 2 * reach:
            steps.append(Step(takes=(Move((rank - reach) % size, 0, count),)))
        else:
            steps.append(Step())
    return steps


def steps_of(
    name: str, rank: int, size: int, count: int, shards: int | None = None, turn: int = 0
) -> list[Step]:
    """`turn` numbers the tensor, so that the servers of `ps` rotate from one to the next."""
    if name == "ps":
        return servers(rank, size, count, shards or size, turn * (shards or 1))
    if name == "simple":
        return servers(rank, size, count, 1, 0)
    return {"ring": ring, "halving": halving}[name](rank, size, count)
