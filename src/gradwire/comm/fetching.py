"""A fetch: one rank asks, and only then does the other send."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwire.comm.base import Comm, Handle

# With hundreds of sends posted, MPICH runs out of room for their acknowledgements, and the
# sender hangs once the receiver has stopped calling MPI.
_WINDOW = 4


class Fetching:
    """One rank's end. Where a backend's receive asks by itself, no request is added to it."""

    def __init__(self, comm: Comm, peer: int) -> None:
        self._comm, self._peer = comm, peer
        self._request = None
        if not comm.pulls_from(peer):
            self._request = torch.zeros(1, dtype=torch.uint8, device=comm.device)

    def serve(self, pieces: Sequence[Tensor]) -> None:
        comm, peer = self._comm, self._peer
        if self._request is not None:
            comm.irecv(self._request, peer).wait()
        sends: deque[Handle] = deque()
        for piece in pieces:
            if len(sends) == _WINDOW:
                sends.popleft().wait()
            sends.append(comm.isend(piece, peer))
        for handle in sends:
            handle.wait()

    def _ask(self) -> None:
        if self._request is not None:
            self._comm.isend(self._request, self._peer).wait()

    def add_to(self, pieces: Sequence[Tensor]) -> None:
        self._ask()
        self._comm.add_from(pieces, self._peer)

    def borrow(self, like: Tensor) -> Tensor:
        self._ask()
        return self._comm.borrow(like, self._peer)
