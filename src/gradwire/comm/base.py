"""The interface that every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol, Self, get_args

import torch
from torch import Tensor

from gradwire.comm.group import Group
from gradwire.comm.tensors import apart, flat_view, overlap, packed, unpack
from gradwire.errors import UsageError

Op = Literal["sum", "avg", "min", "max", "product"]
OPS: tuple[Op, ...] = get_args(Op)

# The smallest range of tags that the MPI standard promises.
MAX_TAG = 32767


class Handle(Protocol):
    def wait(self, timeout: float | None = None) -> None:
        """Returns when the tensor is the caller's again; raises at the deadline."""


@dataclass(frozen=True)
class Then:
    """A handle with something left to do once its transfer is over."""

    handle: Handle
    finish: Callable[[], object]

    def wait(self, timeout: float | None = None) -> None:
        self.handle.wait(timeout)
        self.finish()


# Completes a collective that was started. All ranks finish them in the same order.
Finish = Callable[[], None]


def finished() -> None:
    """For a collective that was over as soon as it had started."""


def check_op(op: str) -> None:
    if op not in OPS:
        raise UsageError(f"{op!r} is not a reduction; use {', '.join(OPS)}")


class Comm(ABC):
    """One rank's end of a group. All ranks make the same collective calls in the same order.

    The public methods take tensors of any layout, and hand contiguous ones to the backend's
    underscored twins. Messages from one peer with one tag arrive in order.
    """

    def __init__(self, group: Group) -> None:
        self.rank, self.size = group.rank, group.size
        self.timeout, self.device = group.timeout, group.device
        self._scratch: dict[object, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def path(self, dtype: torch.dtype) -> str:
        """The way that an all-reduce of this type really takes, for the result file."""

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """A collective call for zeros, in the memory that this backend reduces fastest."""
        return torch.zeros(count, dtype=dtype, device=self.device)

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        """In place. An average of integers is rounded toward zero."""
        check_op(op)
        if tensor.is_contiguous():  # the usual case, where every call made shows in the latency
            self._all_reduce(tensor, op)
            return
        dense = packed(tensor)
        self._all_reduce(dense, op)
        unpack(tensor, dense)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        """All-reduce of a flat tensor that travels as `wire`. It does not average."""
        with self.on_the_wire(flat, wire) as carried:
            self._all_reduce(carried, op)

    @contextmanager
    def on_the_wire(
        self, flat: Tensor, wire: torch.dtype | None, lane: int = -1
    ) -> Iterator[Tensor]:
        """`flat` as `wire`, and copied back afterwards. Several at once need a `lane` each."""
        if wire is None:
            yield flat
            return
        carried = self.scratch(("wire", lane), len(flat), wire).copy_(flat)
        yield carried
        flat.copy_(carried)

    def scratch(self, use: object, count: int, dtype: torch.dtype) -> Tensor:
        """Kept between calls, since fresh memory costs a page fault for every 4 KiB."""
        memory, view = self._scratch.get(use, (None, None))
        if view is not None and view.dtype == dtype and view.numel() == count:
            return view  # making a view costs as much as a short message
        nbytes = count * dtype.itemsize
        if memory is None or len(memory) < nbytes:
            with torch.inference_mode(False):  # or it could be written only in that mode
                memory = torch.empty(nbytes or 8, dtype=torch.uint8, device=self.device)
        view = memory[:nbytes].view(dtype)
        self._scratch[use] = memory, view
        return view

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._check_rank(root)
        dense = packed(tensor)
        self._broadcast(dense, root)
        if self.rank != root:
            unpack(tensor, dense)

    def reduce_scatter(self, share: Tensor, whole: Tensor, op: Op = "sum") -> None:
        """Rank r's `share` becomes the r-th equal part of the reduced `whole`."""
        check_op(op)
        self._check_share(share, whole)
        whole = packed(whole)
        dense = self._apart(packed(share), whole)
        self._reduce_scatter(dense, whole, op)
        unpack(share, dense)

    def all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._check_share(share, whole)
        dense = packed(whole)
        self._all_gather(dense, self._apart(packed(share), dense))
        unpack(whole, dense)

    def reduce_scatter_parts(self, share: Tensor, parts: Sequence[Tensor], op: Op = "sum") -> None:
        """As `reduce_scatter`, with the whole as a list."""
        check_op(op)
        self._check_parts(share, parts)
        parts = [*map(packed, parts)]
        dense = apart(packed(share), parts, parts[self.rank].data_ptr())
        self._reduce_scatter_parts(dense, parts, op)
        unpack(share, dense)

    def all_gather_parts(self, parts: Sequence[Tensor], share: Tensor) -> None:
        self._check_parts(share, parts)
        dense = [*map(packed, parts)]
        if overlap(dense):  # then the last rank's values stand, as with Gloo
            dense = [*map(torch.empty_like, dense)]
        self._all_gather_parts(dense, apart(packed(share), dense, dense[self.rank].data_ptr()))
        for part, each in zip(parts, dense, strict=True):
            unpack(part, each)

    def start_averaging(self, share: Tensor, parts: list[Tensor], lane: int) -> Finish:
        """`reduce_scatter_parts`, unchecked. Several under way at once need a `lane` each."""
        self._reduce_scatter_parts(share, parts, "avg")
        return finished

    def start_gathering(self, parts: list[Tensor]) -> Finish:
        """`all_gather_parts`, unchecked, of a share that is in its place among the parts."""
        self._all_gather_parts(parts, parts[self.rank])
        return finished

    def _apart(self, share: Tensor, whole: Tensor) -> Tensor:
        return apart(share, [whole], whole.data_ptr() + self.rank * share.nbytes)

    def _reduce_scatter_parts(self, share: Tensor, parts: list[Tensor], op: Op) -> None:
        self._reduce_scatter(share, torch.cat([*map(flat_view, parts)]), op)

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        whole = share.new_empty(self.size, share.numel())
        self._all_gather(whole, share)
        for part, row in zip(parts, whole, strict=True):
            flat_view(part).copy_(row)

    def isend(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        return self._isend(packed(tensor), peer, tag)

    def irecv(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        dense = packed(tensor)
        handle = self._irecv(dense, peer, tag)
        return handle if dense is tensor else Then(handle, lambda: unpack(tensor, dense))

    def exchange(
        self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]], tag: int
    ) -> list[Handle]:
        """Starts messages that must all be free to move at once. Each is a tensor and a peer."""
        handles = [self.irecv(tensor, peer, tag) for tensor, peer in receives]
        return handles + [self.isend(tensor, peer, tag) for tensor, peer in sends]

    def pulls_from(self, peer: int) -> bool:
        """Whether a receive asks `peer` for the message, so that nothing moves before it."""
        return False

    def borrow(self, like: Tensor, peer: int, tag: int = 0) -> Tensor:
        """A message such as `like`, flat, to be read but not written until the next one."""
        self._check_address(peer, tag)
        return self._borrow(like, peer, tag)

    def add_from(self, pieces: Sequence[Tensor], peer: int, tag: int = 0) -> None:
        """Receives one message for each flat, contiguous piece, and adds it to that piece."""
        self._check_address(peer, tag)
        if not all(piece.dim() == 1 and piece.is_contiguous() for piece in pieces):
            raise UsageError("a message is added to a flat, contiguous tensor; use irecv and add")
        self._add_from(pieces, peer, tag)

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        room = self.scratch("borrowed", like.numel(), like.dtype)
        self._irecv(room, peer, tag).wait()
        return room

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        def expect(index: int) -> tuple[Tensor, Handle]:
            room = self.scratch(("addend", index % 2), len(pieces[index]), pieces[index].dtype)
            return room, self._irecv(room, peer, tag)

        # The next piece travels while this one is added.
        coming = [expect(index) for index in range(min(2, len(pieces)))]
        for index, piece in enumerate(pieces):
            room, handle = coming[index % 2]
            handle.wait()
            piece.add_(room)
            if index + 2 < len(pieces):
                coming[index % 2] = expect(index + 2)

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: Op) -> None: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor, root: int) -> None: ...

    @abstractmethod
    def _reduce_scatter(self, share: Tensor, whole: Tensor, op: Op) -> None: ...

    @abstractmethod
    def _all_gather(self, whole: Tensor, share: Tensor) -> None: ...

    @abstractmethod
    def _isend(self, tensor: Tensor, peer: int, tag: int) -> Handle: ...

    @abstractmethod
    def _irecv(self, tensor: Tensor, peer: int, tag: int) -> Handle: ...

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise UsageError(f"there is no rank {rank}; the ranks are 0 to {self.size - 1}")

    def _check_address(self, peer: int, tag: int) -> None:
        self._check_rank(peer)
        if peer == self.rank:
            raise UsageError(f"rank {peer} cannot exchange messages with itself; copy instead")
        if not 0 <= tag <= MAX_TAG:
            raise UsageError(f"tag {tag} is out of range; use 0 to {MAX_TAG}")

    def _check_share(self, share: Tensor, whole: Tensor) -> None:
        if whole.numel() != share.numel() * self.size or whole.dtype != share.dtype:
            raise UsageError(
                f"the whole must hold {self.size} shares of {share.numel()} x {share.dtype}, "
                f"but holds {whole.numel()} x {whole.dtype}"
            )

    def _check_parts(self, share: Tensor, parts: Sequence[Tensor]) -> None:
        kinds = {(part.numel(), part.dtype, part.device) for part in parts}
        if len(parts) != self.size or kinds != {(share.numel(), share.dtype, share.device)}:
            raise UsageError(
                f"the list must hold {self.size} tensors of {share.numel()} x {share.dtype}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
