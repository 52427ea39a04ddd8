"""A user's optimizer, run on this rank's pieces of the parameters."""

from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.base import Comm
from gradwire.comm.tensors import flat_view
from gradwire.errors import UsageError
from gradwire.training.buckets import Piece
from gradwire.training.checks.checksums import full_checksum
from gradwire.training.sharding.consolidation import SCALARS, StatePiece, gather_state
from gradwire.training.tensors import groups_of, laid_out_like

_ELEMENTWISE = (
    "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "Rprop",
    "ASGD",
)  # fmt: skip
_TENSORWISE = ("Adafactor", "Muon")


def may_split(optimizer: Optimizer) -> bool:
    """By exact type: a subclass may look across elements, and then a piece gives another result."""
    for name in (*_ELEMENTWISE, *_TENSORWISE):
        if type(optimizer) is getattr(torch.optim, name, None):
            return name in _ELEMENTWISE
    raise UsageError(
        f"the strategy ps cannot tell that {type(optimizer).__qualname__} gives the same result "
        f"on shards; use strategy='allreduce', or torch's {', '.join(_ELEMENTWISE + _TENSORWISE)}"
    )


class _Spread(MutableMapping[Tensor, Any]):
    """An optimizer's `state` while the ranks hold it in pieces. An empty one would pass for it."""

    def _refuse(self, *_: Any) -> Any:
        raise UsageError(
            "with the strategy ps the optimizer's state is spread over the ranks; call the "
            "wrapper's consolidate_state_dict() on every rank after the last step, or with "
            "DistributedSGD use save_checkpoint"
        )

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _refuse

    def __bool__(self) -> bool:
        """torch's `set_state_dict` asks whether there is a state before it replaces it."""
        return True


class ShardedOptimizer:
    """The optimizer keeps its own groups, so schedulers work on it as ever."""

    def __init__(
        self, optimizer: Optimizer, parameters: list[Tensor], served: list[tuple[Piece, Tensor]]
    ) -> None:
        """`served` has this rank's pieces, each with its mean gradient."""
        self._optimizer, self._parameters = optimizer, parameters
        self._split = may_split(optimizer)
        groups = groups_of(optimizer)
        self._groups: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
        self._pieces: list[tuple[Piece, Tensor, Tensor]] = []
        for piece, mean in served:
            parameter, weights = parameters[piece.tensor], self._weights_of(piece)
            self._groups[groups[parameter]].append(weights)
            shaped = mean if self._split else laid_out_like(mean, parameter)
            self._pieces.append((piece, weights, shaped))
        self._live: list[bool] = []
        self._take_state()

    def _weights_of(self, piece: Piece) -> Tensor:
        parameter = self._parameters[piece.tensor]
        return flat_view(parameter)[piece.start : piece.stop] if self._split else parameter.data

    def find_weights(self) -> None:
        """Points the pieces at the parameters' memory again, after that was replaced."""
        for piece, weights, _ in self._pieces:
            weights.data = self._weights_of(piece)

    def describe_state(self) -> str:
        """Returns words that are the same on ranks that were given the same state."""
        if not self.whole:
            return "a state that is spread over the ranks"
        states = (self._optimizer.state.get(each, {}) for each in self._parameters)
        values = [value for state in states for _, value in sorted(state.items())]
        tensors = [value for value in values if isinstance(value, Tensor)]
        return f"a whole state of {len(tensors)} tensors (checksum {full_checksum(tensors)})"

    @property
    def whole(self) -> bool:
        """Before the first step, and after the state was consolidated, loaded or replaced."""
        return not isinstance(self._optimizer.state, _Spread)

    def _take_state(self) -> None:
        """Cuts this rank's part out of the optimizer's own."""
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        for (tensor, start, stop), weights, _ in self._pieces:
            parameter = self._parameters[tensor]
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and self._split and key not in SCALARS:
                    ordered = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
                    value = flat_view(ordered)[start:stop]
                self.state[weights][key] = value.clone() if isinstance(value, Tensor) else value
        served = set(self._parameters)
        self._of_frozen = {p: each for p, each in self._optimizer.state.items() if p not in served}

    def step(self, live: list[bool]) -> None:
        """`live` says which parameters have a gradient. The others skip decay and the count."""
        optimizer: Any = self._optimizer
        if self.whole:
            self._take_state()
        if live != self._live:
            self._live = live
            for piece, weights, mean in self._pieces:
                weights.grad = mean if live[piece.tensor] else None
        theirs = [group["params"] for group in optimizer.param_groups]
        try:
            optimizer.state = self.state
            for group, ours in zip(optimizer.param_groups, self._groups, strict=True):
                group["params"] = ours
            optimizer.step()
        finally:
            optimizer.state = _Spread()
            for group, parameters in zip(optimizer.param_groups, theirs, strict=True):
                group["params"] = parameters

    def consolidate(self, comm: Comm, layouts: list[Tensor]) -> None:
        """Gives the optimizer its whole state on every rank. It is a collective call.

        `layouts` has the parameters as they lay in memory at the last step.
        """
        own = [
            StatePiece(piece.tensor, piece.start if self._split else None, key, value)
            for piece, weights, _ in self._pieces
            for key, value in self.state.get(weights, {}).items()
            if value is not None
        ]
        parameters = dict(zip(layouts, self._parameters, strict=True))
        gathered = {parameters[k]: each for k, each in gather_state(comm, layouts, own).items()}
        self._optimizer.state = defaultdict(dict, self._of_frozen | gathered)
