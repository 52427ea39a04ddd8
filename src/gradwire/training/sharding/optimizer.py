"""Runs the user's optimizer on the pieces of the parameters that this rank owns."""

from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.tensors import flat_view
from gradwire.errors import UsageError
from gradwire.training.buckets import Piece
from gradwire.training.checks.checksums import full_checksum
from gradwire.training.comm_context import CommContext
from gradwire.training.sharding.consolidation import SCALAR_KEYS, StatePiece, gather_state
from gradwire.training.tensors import group_indices, view_like

_ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop",
    "ASGD",
)  # fmt: skip
_TENSORWISE = ("Adafactor", "Muon")


def is_elementwise(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer treats each element alone, so that tensors may be split.

    Raises a UsageError for an unknown optimizer. The exact type is tested, because a subclass may
    combine elements, and would then give another result on a piece.
    """
    for name in (*_ELEMENTWISE, *_TENSORWISE):
        if type(optimizer) is getattr(torch.optim, name, None):
            return name in _ELEMENTWISE
    raise UsageError(
        f"the strategy ps cannot tell that {type(optimizer).__qualname__} gives the same result "
        f"on shards; use strategy='allreduce', or torch's {', '.join(_ELEMENTWISE + _TENSORWISE)}"
    )


class _ShardedState(MutableMapping[Tensor, Any]):
    """Stands in for `optimizer.state` while the ranks hold it in pieces, and raises on any use.

    An empty dict would be mistaken for the real state.
    """

    def _refuse(self, *_: Any) -> Any:
        raise UsageError(
            "with the strategy ps the optimizer's state is spread over the ranks; call the "
            "wrapper's consolidate_state_dict() on every rank after the last step, or with "
            "DistributedSGD use save_checkpoint"
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        """Returns True. torch's `set_state_dict` asks this before it replaces the state."""
        return True


class ShardedOptimizer:
    """Swaps this rank's pieces into the optimizer for the duration of each step.

    The optimizer keeps its own parameter groups, so schedulers work on it as usual.
    """

    def __init__(
        self, optimizer: Optimizer, parameters: list[Tensor], owned: list[tuple[Piece, Tensor]]
    ) -> None:
        """Takes, in `owned`, this rank's pieces, each with its mean gradient."""
        self._optimizer, self._parameters = optimizer, parameters
        self._split = is_elementwise(optimizer)
        groups = group_indices(optimizer)
        self._groups: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
        self._pieces: list[tuple[Piece, Tensor, Tensor]] = []
        for piece, mean in owned:
            parameter, weights = parameters[piece.tensor], self._weights_of(piece)
            self._groups[groups[parameter]].append(weights)
            shaped = mean if self._split else view_like(mean, parameter)
            self._pieces.append((piece, weights, shaped))
        self._has_mean: list[bool] = []
        self._shard_state()

    def _weights_of(self, piece: Piece) -> Tensor:
        parameter = self._parameters[piece.tensor]
        return flat_view(parameter)[piece.start : piece.stop] if self._split else parameter.data

    def refresh_views(self) -> None:
        """Points the pieces at the parameters' memory again, after that was replaced."""
        for piece, weights, _ in self._pieces:
            weights.data = self._weights_of(piece)

    def describe_state(self) -> str:
        """Returns a description that is the same on ranks that were given the same state."""
        if not self.is_consolidated:
            return "a state that is spread over the ranks"
        states = (self._optimizer.state.get(each, {}) for each in self._parameters)
        values = [value for state in states for _, value in sorted(state.items())]
        tensors = [value for value in values if isinstance(value, Tensor)]
        return f"a whole state of {len(tensors)} tensors (checksum {full_checksum(tensors)})"

    @property
    def is_consolidated(self) -> bool:
        """Returns whether the optimizer holds its whole state.

        It does before the first step, and after the state was consolidated, loaded or replaced.
        """
        return not isinstance(self._optimizer.state, _ShardedState)

    def _shard_state(self) -> None:
        """Copies this rank's part out of the optimizer's whole state."""
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        for (tensor, start, stop), weights, _ in self._pieces:
            parameter = self._parameters[tensor]
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and self._split and key not in SCALAR_KEYS:
                    ordered = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    value = flat_view(ordered)[start:stop]
                elif isinstance(value, Tensor) and key not in SCALAR_KEYS:
                    value = value.to(parameter.device)
                self.state[weights][key] = value.clone() if isinstance(value, Tensor) else value
        trained = set(self._parameters)
        self._frozen = {p: each for p, each in self._optimizer.state.items() if p not in trained}

    def step(self, has_mean: list[bool]) -> None:
        """Updates this rank's pieces. `has_mean` says which parameters have a gradient.

        The others get no weight decay, and their step count stays as it is.
        """
        optimizer: Any = self._optimizer
        if self.is_consolidated:
            self._shard_state()
        if has_mean != self._has_mean:
            self._has_mean = has_mean
            for piece, weights, mean in self._pieces:
                weights.grad = mean if has_mean[piece.tensor] else None
        theirs = [group["params"] for group in optimizer.param_groups]
        try:
            optimizer.state = self.state
            for group, ours in zip(optimizer.param_groups, self._groups, strict=True):
                group["params"] = ours
            optimizer.step()
        finally:
            optimizer.state = _ShardedState()
            for group, parameters in zip(optimizer.param_groups, theirs, strict=True):
                group["params"] = parameters

    def consolidate(self, context: CommContext, layouts: list[Tensor]) -> None:
        """Gives the optimizer its whole state on every rank. It is a collective call.

        `layouts` has the parameters as they lay in memory at the last step.
        """
        own = {}
        for piece, weights, _ in self._pieces:
            start = piece.start if self._split else None
            for key, value in self.state.get(weights, {}).items():
                if value is not None:
                    kind = str(value.dtype), value.shape, value.is_cpu
                    own[StatePiece(piece.tensor, start, key, *kind)] = value
        state = gather_state(context, layouts, own)
        gathered = {self._parameters[index]: each for index, each in state.items()}
        self._optimizer.state = defaultdict(dict, self._frozen | gathered)
