"""Defines `Comm`, the interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol, Self, get_args

import torch
from torch import Tensor

from gradwire.comm.group import Group
from gradwire.comm.tensors import (
    any_overlap,
    as_contiguous,
    copy_back,
    copy_if_aliased,
    flat_view,
    split_evenly,
)
from gradwire.errors import UsageError

Op = Literal["sum", "avg", "min", "max", "product"]
OPS: tuple[Op, ...] = get_args(Op)

# The smallest range of tags that the MPI standard promises.
MAX_TAG = 32767
# This tag differs from those of users and of the algorithms.
_PARTS_TAG = 16381

# The collectives in which each part goes from one rank to one other.
Routed = Literal["all_to_all", "gather", "scatter"]


class Handle(Protocol):
    """Tracks a send or a receive that has been started."""

    def wait(self) -> None:
        """Blocks until the caller may use the tensor again. Raises at the group's timeout."""


@dataclass(frozen=True)
class ChainedHandle:
    """Waits for `handle`, and then calls `finish`, for example to copy the data into place."""

    handle: Handle
    finish: Callable[[], object]

    def wait(self) -> None:
        self.handle.wait()
        self.finish()


# Completes a collective that was started. All ranks finish them in the same order.
Finish = Callable[[], None]


def finished() -> None:
    """Does nothing. It is the `Finish` of a collective that was over as soon as it had started."""


def then(finish: Finish, follow: Callable[[], object]) -> Finish:
    """Returns a `Finish` that calls `follow` afterwards, for example to copy the result."""

    def both() -> None:
        finish()
        follow()

    return both


def check_op(op: str) -> None:
    if op not in OPS:
        raise UsageError(f"{op!r} is not a reduction; use {', '.join(OPS)}")


class Comm(ABC):
    """Runs one rank's collectives, sends and receives on a group.

    All ranks make the same collective calls in the same order. Messages from one peer with one tag
    arrive in order. The public methods take tensors of any layout, and hand contiguous ones to the
    methods of the same name with an underscore, which a backend implements.
    """

    def __init__(self, group: Group) -> None:
        self.rank, self.size = group.rank, group.size
        self.timeout, self.device = group.timeout, group.device
        self._scratch: dict[object, tuple[Tensor, Tensor]] = {}

    @abstractmethod
    def path(self, dtype: torch.dtype) -> str:
        """Describes how an all-reduce of `dtype` really travels, for the result file."""

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """Returns zeros in the memory that this backend reduces fastest. All ranks must call it."""
        return torch.zeros(count, dtype=dtype, device=self.device)

    def all_reduce(self, tensor: Tensor, op: Op = "sum") -> None:
        """Reduces `tensor` over all ranks, in place. An integer average is rounded toward zero."""
        check_op(op)
        if tensor.is_contiguous():  # the usual case, in which every extra call adds latency
            self._all_reduce(tensor, op)
            return
        dense = as_contiguous(tensor)
        self._all_reduce(dense, op)
        copy_back(tensor, dense)

    def all_reduce_as(self, flat: Tensor, op: Op, wire: torch.dtype | None) -> None:
        """All-reduces a flat tensor, sending it as the dtype `wire`. `op` must not be "avg"."""
        with self.on_the_wire(flat, wire) as cast:
            self._all_reduce(cast, op)

    @contextmanager
    def on_the_wire(
        self, flat: Tensor, wire: torch.dtype | None, slot: int = -1
    ) -> Iterator[Tensor]:
        """Yields `flat` cast to `wire`, then copies it back. Concurrent uses need a `slot` each."""
        if wire is None:
            yield flat
            return
        cast = self.scratch(("wire", slot), len(flat), wire).copy_(flat)
        yield cast
        flat.copy_(cast)

    def scratch(self, use: object, count: int, dtype: torch.dtype) -> Tensor:
        """Returns the buffer kept for `use`, since fresh memory costs a page fault per 4 KiB."""
        memory, view = self._scratch.get(use, (None, None))
        if view is not None and view.dtype == dtype and view.numel() == count:
            return view  # making a view costs as much as a short message
        if memory is None or memory.dtype != dtype or memory.numel() < count:
            # An inference tensor is read-only outside inference mode. In that mode `view(dtype)`
            # makes one, as allocating does, while a slice of an ordinary tensor stays ordinary.
            with torch.inference_mode(False):
                if memory is None or memory.nbytes < count * dtype.itemsize:
                    nbytes = (count * dtype.itemsize // 16 + 1) * 16  # whole elements of any dtype
                    memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
                memory = memory.view(dtype)
        view = memory[:count]
        self._scratch[use] = memory, view
        return view

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._check_rank(root)
        dense = as_contiguous(tensor)
        self._broadcast(dense, root)
        if self.rank != root:
            copy_back(tensor, dense)

    def reduce(self, tensor: Tensor, root: int, op: Op = "sum") -> None:
        """Reduces `tensor` over all ranks into the root's. Gloo may overwrite the others too."""
        check_op(op)
        self._check_rank(root)
        dense = as_contiguous(tensor)
        self._reduce(dense, root, op)
        if self.rank == root:
            copy_back(tensor, dense)

    def reduce_scatter(self, share: Tensor, whole: Tensor, op: Op = "sum") -> None:
        """Reduces `whole` over all ranks, and writes its r-th equal part to rank r's `share`."""
        check_op(op)
        self._check_share(share, whole)
        whole = as_contiguous(whole)
        dense = self._copy_if_aliased(as_contiguous(share), whole)
        self._reduce_scatter(dense, whole, op)
        copy_back(share, dense)

    def all_gather(self, whole: Tensor, share: Tensor) -> None:
        """Writes rank r's `share` to the r-th equal part of every rank's `whole`."""
        self._check_share(share, whole)
        dense = as_contiguous(whole)
        self._all_gather(dense, self._copy_if_aliased(as_contiguous(share), dense))
        copy_back(whole, dense)

    def reduce_scatter_parts(self, share: Tensor, parts: Sequence[Tensor], op: Op = "sum") -> None:
        """Does `reduce_scatter` on a list with one tensor for each rank."""
        check_op(op)
        self._check_parts(share, parts)
        parts = [*map(as_contiguous, parts)]
        dense = copy_if_aliased(as_contiguous(share), parts, parts[self.rank].data_ptr())
        self._reduce_scatter_parts(dense, parts, op)
        copy_back(share, dense)

    def all_gather_parts(self, parts: Sequence[Tensor], share: Tensor) -> None:
        """Does `all_gather` into a list with one tensor for each rank."""
        self._check_parts(share, parts)
        dense = [*map(as_contiguous, parts)]
        if any_overlap(dense):  # then the last rank's values stand, as with Gloo
            dense = [*map(torch.empty_like, dense)]
        share = copy_if_aliased(as_contiguous(share), dense, dense[self.rank].data_ptr())
        self._all_gather_parts(dense, share)
        for part, gathered in zip(parts, dense, strict=True):
            copy_back(part, gathered)

    def all_to_all_parts(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        kind: Routed = "all_to_all",
        root: int = 0,
    ) -> None:
        """Sends `inputs[r]` to rank r, and fills `outputs[r]` from it. Each may have any length.

        A gather or a scatter is such a call with empty parts; `kind` and `root` then name it.
        """
        kinds = {(part.dtype, part.device) for part in (*outputs, *inputs)}
        if not len(outputs) == len(inputs) == self.size or len(kinds) > 1:
            raise UsageError(
                f"each list must hold {self.size} tensors, all of one dtype and device"
            )
        dense, inputs = [*map(as_contiguous, outputs)], [*map(as_contiguous, inputs)]
        if any_overlap([*dense, *inputs]):
            dense = [*map(torch.empty_like, dense)]
        self._all_to_all_parts(dense, inputs, kind, root)
        for output, received in zip(outputs, dense, strict=True):
            copy_back(output, received)

    def gather_parts(self, parts: Sequence[Tensor], share: Tensor, root: int) -> None:
        """Writes rank r's `share` to the root's `parts[r]`. The other ranks' `parts` are unused."""
        inputs = self._only_for(root, share)
        outputs = parts if self.rank == root else [share.new_empty(0)] * self.size
        self.all_to_all_parts(outputs, inputs, "gather", root)

    def scatter_parts(self, share: Tensor, parts: Sequence[Tensor], root: int) -> None:
        """Writes the root's `parts[r]` to rank r's `share`. The other ranks' `parts` are unused."""
        outputs = self._only_for(root, share)
        inputs = parts if self.rank == root else [share.new_empty(0)] * self.size
        self.all_to_all_parts(outputs, inputs, "scatter", root)

    def _only_for(self, root: int, share: Tensor) -> list[Tensor]:
        """Returns a part for each rank, of which all are empty but the root's, which is `share`."""
        self._check_rank(root)
        empty = share.new_empty(0)
        return [share if rank == root else empty for rank in range(self.size)]

    # These three take contiguous tensors that do not overlap, and cut them into equal parts. A
    # library that has them overrides them, so that benchmarks time it at its best.
    def all_to_all(self, received: Tensor, sent: Tensor) -> None:
        self.all_to_all_parts(split_evenly(received, self.size), split_evenly(sent, self.size))

    def gather(self, whole: Tensor, share: Tensor, root: int) -> None:
        self.gather_parts(split_evenly(whole, self.size), share, root)

    def scatter(self, share: Tensor, whole: Tensor, root: int) -> None:
        self.scatter_parts(share, split_evenly(whole, self.size), root)

    def _all_to_all_parts(
        self, outputs: list[Tensor], inputs: list[Tensor], kind: Routed, root: int
    ) -> None:
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        handles = self._start_parts(outputs, inputs, peers)
        flat_view(outputs[self.rank]).copy_(flat_view(inputs[self.rank]))
        for handle in handles:
            handle.wait()

    def _start_parts(
        self, outputs: list[Tensor], inputs: list[Tensor], peers: list[int]
    ) -> list[Handle]:
        """Starts the messages of an all-to-all to and from `peers`, leaving out the empty ones."""
        sends = [(inputs[peer], peer) for peer in peers if inputs[peer].numel()]
        receives = [(outputs[peer], peer) for peer in peers if outputs[peer].numel()]
        return self.exchange(sends, receives, _PARTS_TAG)

    def start_all_reduce_mean(self, flat: Tensor) -> Finish:
        """Starts averaging a flat tensor of gradients, in place and in their own dtype."""
        self._all_reduce(flat, "avg")
        return finished

    def start_averaging(self, share: Tensor, parts: list[Tensor], slot: int) -> Finish:
        """Starts an unchecked, averaging reduce-scatter. Concurrent ones need a `slot` each."""
        self._reduce_scatter_parts(share, parts, "avg")
        return finished

    def start_reduce_scatter(self, share: Tensor, parts: list[Tensor]) -> Finish:
        """Starts a reduce-scatter that sums. By default it has finished when this returns."""
        self.reduce_scatter_parts(share, parts)
        return finished

    def start_gathering(self, parts: list[Tensor]) -> Finish:
        """Starts an unchecked all-gather, in which this rank's share is `parts[self.rank]`."""
        self._all_gather_parts(parts, parts[self.rank])
        return finished

    def _copy_if_aliased(self, share: Tensor, whole: Tensor) -> Tensor:
        return copy_if_aliased(share, [whole], whole.data_ptr() + self.rank * share.nbytes)

    def _reduce_scatter_parts(self, share: Tensor, parts: list[Tensor], op: Op) -> None:
        self._reduce_scatter(share, torch.cat([*map(flat_view, parts)]), op)

    def _all_gather_parts(self, parts: list[Tensor], share: Tensor) -> None:
        whole = share.new_empty(self.size, share.numel())
        self._all_gather(whole, share)
        for part, row in zip(parts, whole, strict=True):
            flat_view(part).copy_(row)

    def isend(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        return self._isend(as_contiguous(tensor), peer, tag)

    def irecv(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        dense = as_contiguous(tensor)
        handle = self._irecv(dense, peer, tag)
        if dense is tensor:
            return handle
        return ChainedHandle(handle, lambda: copy_back(tensor, dense))

    def exchange(
        self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]], tag: int
    ) -> list[Handle]:
        """Starts sends and receives that must progress together. Each is a tensor and a peer."""
        handles = [self.irecv(tensor, peer, tag) for tensor, peer in receives]
        return handles + [self.isend(tensor, peer, tag) for tensor, peer in sends]

    def pulls_from(self, peer: int) -> bool:
        """Returns whether a message from `peer` moves only once its receive has been posted."""
        return False

    def borrow(self, like: Tensor, peer: int, tag: int = 0) -> Tensor:
        """Receives a message sized as `like`, and returns it flat, read-only until the next one."""
        self._check_address(peer, tag)
        return self._borrow(like, peer, tag)

    def add_from(self, pieces: Sequence[Tensor], peer: int, tag: int = 0) -> None:
        """Receives one message for each flat, contiguous piece, and adds it to that piece."""
        self._check_address(peer, tag)
        if not all(piece.dim() == 1 and piece.is_contiguous() for piece in pieces):
            raise UsageError("a message is added to a flat, contiguous tensor; use irecv and add")
        self._add_from(pieces, peer, tag)

    def _borrow(self, like: Tensor, peer: int, tag: int) -> Tensor:
        buffer = self.scratch("borrowed", like.numel(), like.dtype)
        self._irecv(buffer, peer, tag).wait()
        return buffer

    def _add_from(self, pieces: Sequence[Tensor], peer: int, tag: int) -> None:
        def post_receive(index: int) -> tuple[Tensor, Handle]:
            buffer = self.scratch(("addend", index % 2), len(pieces[index]), pieces[index].dtype)
            return buffer, self._irecv(buffer, peer, tag)

        # The next piece travels while this one is added.
        receives = [post_receive(index) for index in range(min(2, len(pieces)))]
        for index, piece in enumerate(pieces):
            buffer, handle = receives[index % 2]
            handle.wait()
            piece.add_(buffer)
            if index + 2 < len(pieces):
                receives[index % 2] = post_receive(index + 2)

    @abstractmethod
    def _all_reduce(self, tensor: Tensor, op: Op) -> None: ...

    @abstractmethod
    def _broadcast(self, tensor: Tensor, root: int) -> None: ...

    @abstractmethod
    def _reduce(self, tensor: Tensor, root: int, op: Op) -> None: ...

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
