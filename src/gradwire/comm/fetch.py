"""Fetches tensors from another rank, so that no bytes move until the receiver asks for them."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Handle

# How many sends may wait for a receive that pulls them.
_MAX_AWAITING_PULL = 64
# With hundreds of sends under way, MPICH runs out of room for their acknowledgements, and the
# sender hangs once the receiver has stopped calling MPI.
_MAX_IN_FLIGHT = 4


class Fetching:
    """Serves or requests fetches, as one of the two ranks.

    A fetch starts with a request of one byte, unless the backend's receive asks by itself.
    """

    def __init__(self, comm: Comm, peer: int) -> None:
        self._comm, self._peer = comm, peer
        self._request = None
        if not comm.pulls_from(peer):
            self._request = torch.zeros(1, dtype=torch.uint8, device=comm.device)

    def prepare_replies(self, replies: Sequence[Sequence[Tensor]]) -> Callable[[], None]:
        """Prepares for one fetch per reply, and returns the function that serves them all."""
        comm, peer, request = self._comm, self._peer, self._request
        if request is None:
            pieces = chain.from_iterable(replies)
            sends = deque(comm.isend(piece, peer) for piece in islice(pieces, _MAX_AWAITING_PULL))
            return lambda: self._send(pieces, sends, _MAX_AWAITING_PULL)

        def serve() -> None:
            for reply in replies:
                comm.irecv(request, peer).wait()
                self._send(reply, deque(), _MAX_IN_FLIGHT)

        return serve

    def _send(self, pieces: Iterable[Tensor], sends: deque[Handle], limit: int) -> None:
        """Sends `pieces` after those in `sends`, with at most `limit` in flight, and waits."""
        for piece in pieces:
            if len(sends) == limit:
                sends.popleft().wait()
            sends.append(self._comm.isend(piece, self._peer))
        for send in sends:
            send.wait()

    def _send_request(self) -> None:
        if self._request is not None:
            self._comm.isend(self._request, self._peer).wait()

    def add_to(self, pieces: Sequence[Tensor]) -> None:
        """Fetches one reply, and adds each of its pieces to the matching one of `pieces`."""
        self._send_request()
        self._comm.add_from(pieces, self._peer)

    def borrow(self, like: Tensor) -> Tensor:
        """Fetches a tensor sized as `like`, and returns it flat, read-only until the next one."""
        self._send_request()
        return self._comm.borrow(like, self._peer)
