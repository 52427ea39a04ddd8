"""Implements the DDP hook of `gradwire.hooks`, which averages buckets in 8 or 4 bits."""

import warnings
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gradwire.comm.base import Finish
from gradwire.comm.host_discovery import find_hosts
from gradwire.comm.quantization.buckets import QuantizedBucket, Span, blocks_in
from gradwire.comm.quantization.collectives import QuantizedCollectives, Rows, Stages, advance
from gradwire.comm.store import StoreAllGather
from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.errors import MismatchError, UsageError
from gradwire.training.comm_context import from_process_group
from gradwire.training.error_feedback import ErrorFeedback


def _start_all_to_all(group: dist.ProcessGroup | None, received: Rows, sent: Rows) -> Finish:
    ranks = range(dist.get_world_size(group))
    outputs, inputs = ([each.counts.get(rank, 0) for rank in ranks] for each in (received, sent))
    work = dist.all_to_all_single(
        received.tensor, sent.tensor, outputs, inputs, group, async_op=True
    )
    wait: Finish = work.wait
    return wait


def _connect(process_group: dist.ProcessGroup | None, bits: int) -> QuantizedCollectives:
    """Finds out which ranks share a host. All ranks must call it."""
    group = from_process_group(process_group)
    if len({*StoreAllGather(group.with_prefix("bits")).exchange(bits, int)}) > 1:
        raise MismatchError("the ranks disagree on QuantizedState's bits; give all the same")
    hosts = find_hosts(group.with_prefix("hosts"))
    return QuantizedCollectives(partial(_start_all_to_all, process_group), group.rank, hosts, bits)


class QuantizedState:
    """Holds this rank's error feedback for `quantized_hook`. Each DDP module needs its own.

    `process_group` must be the one that DDP uses, and `bits` is 8 or 4.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None, bits: int = 8) -> None:
        if bits not in QUANTIZED_BITS.values():
            raise UsageError(f"bits is {bits!r}; use 8 or 4")
        self.process_group, self.bits = process_group, int(bits)
        self._collectives: QuantizedCollectives | None = None
        self._feedback = ErrorFeedback()
        # Each parameter's blocks, numbered in the order in which the hook first saw them.
        self._spans: dict[Tensor, Span] = {}
        self._block_count = 0
        # The lengths of the parameters in a state that was loaded before they had been seen.
        self._saved_lengths: list[int] = []
        self._buckets: dict[tuple[Span, ...], QuantizedBucket] = {}
        # The collectives of each bucket that is under way, with its future and its result.
        self._under_way: list[tuple[list[Stages], Future[Tensor], Tensor]] = []
        self._in_round = False

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's error feedback. Save it on every rank, as each has its own."""
        lengths = [span.length for span in self._spans.values()]
        lengths += self._saved_lengths[len(lengths) :]
        rank = dist.get_rank(self.process_group)
        return {"rank": rank, "lengths": lengths, **self._feedback.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what this rank saved. Given another rank's, it starts without error feedback."""
        if not {"rank", "lengths", "blocks", "errors", "loss_scale"} <= {*state_dict}:
            raise UsageError("that is not a QuantizedState's; give what its state_dict() returned")
        self._saved_lengths = [*state_dict["lengths"]]
        self._feedback.load_state_dict(state_dict)
        if state_dict["rank"] != dist.get_rank(self.process_group):
            self._discard_saved(f"rank {state_dict['rank']}'s; save and load one on each rank")
        self._check_saved_lengths()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the process group, as torch's own hooks do. A copy uses the default one."""
        return {"bits": self.bits, **self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedState.__init__(self, None, state["bits"])
        # Unpickling needs no process group, as a script may only want the weights beside this.
        if dist.is_initialized():
            self.load_state_dict(state)

    def _discard_saved(self, reason: str) -> None:
        warnings.warn(f"the loaded error feedback is left out, as it is {reason}", stacklevel=3)
        self._saved_lengths = []
        self._feedback.load_state_dict(None)

    def _check_saved_lengths(self) -> None:
        pairs = zip(self._spans.values(), self._saved_lengths, strict=False)
        if any(span.length != saved for span, saved in pairs):
            self._discard_saved("for other parameters; use the same model and arguments of DDP")

    def _span_of(self, parameter: Tensor) -> Span:
        if parameter not in self._spans:
            length = parameter.numel() * (2 if parameter.is_complex() else 1)
            self._spans[parameter] = Span(length, self._block_count)
            self._block_count += blocks_in(length)
        return self._spans[parameter]

    def _bucket_for(self, parameters: list[Tensor], device: torch.device) -> QuantizedBucket:
        """Returns the bucket of these parameters. A new one takes over the errors of older ones."""
        spans = tuple(span for span in map(self._span_of, parameters) if span.length)
        if spans not in self._buckets:
            self._check_saved_lengths()
            self._collectives = self._collectives or _connect(self.process_group, self.bits)
            for old in [each for each in self._buckets if not {*each}.isdisjoint(spans)]:
                self._feedback.remove(self._buckets.pop(old).buffers)
            self._buckets[spans] = QuantizedBucket(self._collectives, spans, device)
            self._feedback.add(self._buckets[spans].buffers)
        return self._buckets[spans]

    def _start(self, parameters: list[Tensor], buffer: Tensor) -> Future[Tensor]:
        """Starts a bucket's first stage, and then takes each earlier bucket one stage further."""
        if not self._in_round:
            self._in_round = True
            self._feedback.begin_round()
        flat = torch.view_as_real(buffer).view(-1) if buffer.is_complex() else buffer
        bucket = self._bucket_for(parameters, flat.device)
        stages = advance(bucket.stages(flat, dist.get_world_size(self.process_group)))
        self._advance()
        future: Future[Tensor] = Future(devices=None if buffer.is_cpu else [buffer.device])
        self._under_way.append((stages, future, buffer))
        return future

    def _advance(self) -> None:
        earlier, self._under_way = self._under_way, []
        for stages, future, buffer in earlier:
            if stages := advance(stages):
                self._under_way.append((stages, future, buffer))
            else:
                future.set_result(buffer)

    @torch.no_grad()
    def _end_round(self) -> None:
        self._in_round = False
        while self._under_way:
            self._advance()

    def _after_backward(self) -> None:
        """Ends the round even if DDP skipped its last bucket, for having only unused parameters."""
        # A reentrant checkpoint runs a backward pass of its own, inside a node of the outer one.
        if torch._C._current_autograd_node() is None:
            self._end_round()


def quantized_hook(state: QuantizedState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages a bucket's gradients over the ranks, in `state.bits` bits between hosts.

    The buckets travel while the backward pass goes on.
    """
    if not isinstance(state, QuantizedState):
        raise UsageError("register quantized_hook with a QuantizedState as its state")
    # Every collective starts here, and none in a future's callback. Callbacks run in no fixed
    # order with DDP's own collectives, so the ranks would pair up different calls.
    buffer, group = bucket.buffer(), state.process_group
    size = dist.get_world_size(group)
    future: Future[Tensor]
    with torch.no_grad():
        if buffer.is_sparse or size == 1:
            work = dist.all_reduce(buffer.div_(size), group=group, async_op=True)
            future = work.get_future().then(lambda done: done.value()[0])
        else:
            future = state._start(bucket.parameters(), buffer)
    if bucket.is_last():
        state._end_round()
    elif torch._C._current_graph_task_id() != -1:  # a rank that has joined has no backward pass
        torch.autograd.Variable._execution_engine.queue_callback(state._after_backward)
    return future
