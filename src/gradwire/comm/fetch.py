"""A fetch: one rank stands by, the other asks, and only then do the bytes move."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Handle

# How many sends may wait for a receive that pulls them.
_ON_OFFER = 64
# With hundreds of sends under way, MPICH runs out of room for their acknowledgements, and the
# sender hangs once the receiver has stopped calling MPI.
_UNDER_WAY = 4


class Fetching:
    """One rank's end. Where a backend's receive asks by itself, no request is added to it."""

    def __init__(self, comm: Comm, peer: int) -> None:
        self._comm, self._peer = comm, peer
        self._request = None
        if not comm.pulls_from(peer):
            self._request = torch.zeros(1, dtype=torch.uint8, device=comm.device)

    def stand_by(self, replies: Sequence[Sequence[Tensor]]) -> Callable[[], None]:
        """Gets ready for one fetch per reply, and returns the function that serves them all."""
        comm, peer, request = self._comm, self._peer, self._request
        if request is None:
            pieces = chain.from_iterable(replies)
            sends = deque(comm.isend(piece, peer) for piece in islice(pieces, _ON_OFFER))
            return lambda: self._send(pieces, sends, _ON_OFFER)

        def serve() -> None:
            for reply in replies:
                comm.irecv(request, peer).wait()
                self._send(reply, deque(), _UNDER_WAY)

        return serve

    def _send(self, pieces: Iterable[Tensor], sends: deque[Handle], most: int) -> None:
        for piece in pieces:
            if len(sends) == most:
                sends.popleft().wait()
            sends.append(self._comm.isend(piece, self._peer))
        for send in sends:
            send.wait()

    def _ask(self) -> None:
        if self._request is not None:
            self._comm.isend(self._request, self._peer).wait()

    def add_to(self, pieces: Sequence[Tensor]) -> None:
        self._ask()
        self._comm.add_from(pieces, self._peer)

    def borrow(self, like: Tensor) -> Tensor:
        self._ask()
        return self._comm.borrow(like, self._peer)
