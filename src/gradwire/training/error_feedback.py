"""Keeps one rank's quantisation errors between steps, and saves and loads them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.comm.quantization.buckets import PADDING, ErrorBuffer
from gradwire.comm.wire import BLOCK
from gradwire.training.loss_scale import current_loss_scale, follow_grad_scalers

# The numbers of some blocks, in rising order, and each one's errors.
Errors = tuple[Tensor, Tensor]


def _concatenate(parts: Sequence[Errors]) -> Errors:
    """Returns the errors of all parts as one copy on the CPU, without any padding."""
    blocks = torch.cat([torch.tensor([PADDING], device="cpu"), *(each for each, _ in parts)])
    first = torch.zeros(1, BLOCK, dtype=torch.float32, device="cpu")
    errors = torch.cat([first, *(each.cpu() for _, each in parts)])
    order = blocks.argsort()[int((blocks == PADDING).sum()) :]
    return blocks[order], errors[order]


def _errors_in(buffers: Iterable[ErrorBuffer]) -> list[Errors]:
    return [(each.blocks.flatten(), each.errors.view(-1, BLOCK)) for each in buffers]


class ErrorFeedback:
    """Keeps the errors of a model's buckets valid as the loss scale and the buckets change."""

    def __init__(self, buffers: Iterable[ErrorBuffer] = ()) -> None:
        follow_grad_scalers()
        self._buffers = [*buffers]
        # The errors of blocks that are in no bucket at present.
        self._spare = _concatenate([])
        self._loss_scale: Tensor | None = None

    def add(self, buffers: Sequence[ErrorBuffer]) -> None:
        """Adds a new bucket's buffers, and fills them with any errors kept for their blocks."""
        blocks, errors = self._spare
        unused = torch.ones_like(blocks, dtype=torch.bool)
        for each in buffers if len(blocks) else ():
            places = torch.searchsorted(blocks, each.blocks).clamp_(max=len(blocks) - 1)
            is_known = blocks[places] == each.blocks
            each.errors.copy_(errors[places] * is_known.unsqueeze(-1))
            unused[places[is_known]] = False
        self._spare = blocks[unused], errors[unused]
        self._buffers += buffers

    def remove(self, buffers: Sequence[ErrorBuffer]) -> None:
        """Removes a bucket's buffers, and keeps their errors for the buckets that replace it."""
        self._spare = _concatenate([self._spare, *_errors_in(buffers)])
        self._buffers = [each for each in self._buffers if each not in buffers]

    def _multiply(self, factor: Tensor) -> None:
        if factor.is_cpu and factor == 1:  # asking a GPU would cost more than multiplying
            return
        for each in self._buffers:
            each.errors.mul_(factor.to(each.errors.device))
        if len(self._spare[0]):
            self._spare[1].mul_(factor.cpu())

    def _forget_after_overflow(self) -> None:
        """Clears all errors if the last gradients overflowed.

        That step is skipped. Its gradients that stayed finite may be huge, and so their errors.
        """
        if flags := [each.overflowed for each in self._buffers]:
            self._multiply(~torch.stack(flags).any())
            torch._foreach_zero_(flags)

    def begin_round(self) -> None:
        """Prepares for the gradients of a backward pass, whose loss may have another scale."""
        self._forget_after_overflow()
        before, self._loss_scale = self._loss_scale, current_loss_scale()
        if before is not None and self._loss_scale is not None:
            # After enough overflows the scale is 0.
            self._multiply((self._loss_scale / before).nan_to_num_(0, 0, 0))

    def state_dict(self) -> dict[str, Any]:
        self._forget_after_overflow()
        blocks, errors = _concatenate([self._spare, *_errors_in(self._buffers)])
        scale = None if self._loss_scale is None else self._loss_scale.cpu()
        return {"blocks": blocks, "errors": errors, "loss_scale": scale}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Loads what `state_dict` returned. With None, it clears the errors."""
        buffers, self._buffers = self._buffers, []
        for each in buffers:
            each.errors.zero_()
            each.overflowed.zero_()
        self._spare = _concatenate(
            [(state["blocks"].cpu(), state["errors"].float())] if state else []
        )
        scale = state["loss_scale"] if state else None
        self._loss_scale = None if scale is None else scale.cpu()
        self.add(buffers)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Restores the errors after the block, for a reduction whose result is thrown away."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)
