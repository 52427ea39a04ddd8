"""The interface that every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, Self, get_args

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store

from gradwire.errors import UsageError

Op = Literal["sum", "avg", "min", "max", "product"]
OPS: tuple[Op, ...] = get_args(Op)

# The smallest range of tags that the MPI standard promises.
MAX_TAG = 32767


@dataclass(frozen=True)
class Group:
    """What a backend needs in order to connect. The store's keys are for this group alone."""

    rank: int
    size: int
    store: Store
    timeout: float
    device: torch.device

    def within(self, name: str) -> "Group":
        """The same ranks, with keys of their own."""
        store = PrefixStore(name, self.store)
        return Group(self.rank, self.size, store, self.timeout, self.device)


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


def _packed(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    if tensor.layout != torch.strided:
        raise UsageError("sparse tensors cannot be sent; convert with to_dense() if you mean to")
    return tensor.detach().contiguous()


def _unpack(tensor: Tensor, packed: Tensor) -> None:
    if packed is not tensor:
        tensor.detach().copy_(packed)


class Comm(ABC):
    """One rank's end of a group. All ranks make the same collective calls in the same order.

    The public methods take tensors of any layout, and hand contiguous ones to the backend's
    underscored twins. Messages from one peer with one tag arrive in order.
    """

    def __init__(self, group: Group) -> None:
        self.rank, self.size = group.rank, group.size
        self.timeout, self.device = group.timeout, group.device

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
        if op not in OPS:
            raise _unknown(op)
        if tensor.is_contiguous():  # the usual case, where every call made shows in the latency
            self._all_reduce(tensor, op)
            return
        packed = _packed(tensor)
        self._all_reduce(packed, op)
        _unpack(tensor, packed)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        self._check_rank(root)
        packed = _packed(tensor)
        self._broadcast(packed, root)
        if self.rank != root:
            _unpack(tensor, packed)

    def reduce_scatter(self, share: Tensor, whole: Tensor, op: Op = "sum") -> None:
        """Rank r's `share` becomes the r-th equal part of the reduced `whole`."""
        if op not in OPS:
            raise _unknown(op)
        self._check_share(share, whole)
        packed = _packed(share)
        self._reduce_scatter(packed, _packed(whole), op)
        _unpack(share, packed)

    def all_gather(self, whole: Tensor, share: Tensor) -> None:
        self._check_share(share, whole)
        packed = _packed(whole)
        self._all_gather(packed, _packed(share))
        _unpack(whole, packed)

    def isend(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        return self._isend(_packed(tensor), peer, tag)

    def irecv(self, tensor: Tensor, peer: int, tag: int = 0) -> Handle:
        self._check_address(peer, tag)
        packed = _packed(tensor)
        handle = self._irecv(packed, peer, tag)
        return handle if packed is tensor else Then(handle, lambda: _unpack(tensor, packed))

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _unknown(op: str) -> UsageError:
    return UsageError(f"{op!r} is not a reduction; use {', '.join(OPS)}")
