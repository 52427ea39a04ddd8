"""Trains one rank's replica with a DistributedOptimizer, and saves and loads its state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.training.checkpoint.lossy_state import KEY
from gradwire.training.checkpoint.state import check_fits, extra_state, load_state, state_of
from gradwire.training.comm_context import Workers
from gradwire.training.optimizer import DistributedOptimizer
from gradwire.training.plan import Plan
from gradwire.training.replica import Replica, check_device, random_state, set_random_state
from gradwire.training.stepper import Stepper

_FIXED = ("module", "optimizer", "batches")


class Trainer(Stepper):
    """Runs synchronised steps, for DistributedSGD and for the `train` benchmark.

    A worker has `devices` ranks. The strategy `simple` sums them with the algorithm `inside`.
    """

    def __init__(
        self, replica: Replica, group: Group, plan: Plan, devices: int, inside: str
    ) -> None:
        if not isinstance(replica, Replica):
            raise UsageError(f"model_creator returned {type(replica).__name__}; return a Replica")
        check_device(replica, group.device)
        super().__init__(replica)
        self._group = group
        self.optimizer = DistributedOptimizer._on_group(
            group, replica.optimizer, replica.module, plan, Workers(devices, inside)
        )
        self.recorder = self.optimizer._context.recorder
        # Holds the blocks of `DistributedSGD.shared_weights` that are open.
        self.open_blocks: list[ExitStack] = []

    def clip(self, max_norm: float) -> None:
        self.optimizer.clip_grad_norm_(max_norm)

    def no_sync(self) -> AbstractContextManager[None]:
        return self.optimizer.no_sync()  # type: ignore[no-any-return]

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [*self.optimizer._step_strategy.local_state().values()]

    def weights(self) -> Iterator[Tensor]:
        with self.optimizer.shared_weights():
            yield from super().weights()

    def exchange(self) -> None:
        self.optimizer.zero_grad()
        self.optimizer._step_strategy.warm_up()
        if diloco := self.optimizer._diloco:
            diloco.outer.exchange()

    def apply(self, function: Callable[[Replica], object]) -> object:
        """Returns `function(replica)`. Raises if it replaces the module, optimizer or batches.

        Training keeps references to those three, and would ignore the new ones.
        """
        replica, before = self.replica, dict(vars(self.replica))
        try:
            value = function(replica)
        finally:
            replaced = [name for name in _FIXED if getattr(replica, name) is not before[name]]
            if replaced:  # restores all fields, as a new scheduler may belong to the new optimizer
                vars(replica).update(before)
        if replaced:
            raise UsageError(
                f"a replica's {replaced[0]} cannot be replaced once training has started; change "
                "it in place, or save a checkpoint and restore it into a new DistributedSGD"
            )
        return value

    def rank_state(self) -> dict[str, Any]:
        """Returns the part of a checkpoint that differs from rank to rank."""
        state = {
            "random": random_state(),
            "data": self.batch_iterator.state_dict(),
            "extra": extra_state(self.replica),
        }
        if lossy := self.optimizer._lossy:
            state[KEY] = lossy.own(whole_worker=False)
            if self._group.rank == 0 and "worker" in state[KEY]:
                state[KEY]["worker"]["optimizer"] = None  # the shared part has it already
        return state

    def shared_state(self) -> dict[str, Any]:
        """Returns the state that all ranks share. Consolidate the optimizer first."""
        with self.optimizer.shared_weights():
            state = {"steps": self.steps, **state_of(self.replica)}
            if self.optimizer._diloco:  # the worker's own weights return after the block
                state["module"] = tree_map_only(Tensor, Tensor.clone, state["module"])
        if lossy := self.optimizer._lossy:
            state["optimizer"][KEY] = lossy.common()
        return state

    def _data_position(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns this rank's position in its data, given the state of each rank that was saved."""
        if len(ranks) == self._group.size:
            return dict(ranks[self._group.rank]["data"])
        # Skips the same total number of batches, divided among the new number of ranks.
        position = ranks[0]["data"]
        taken = position["taken"] * len(ranks) // self._group.size
        return {"epoch": position["epoch"], "taken": taken, "at_start": None}

    def check_fits(self, state: dict[str, Any]) -> None:
        """Raises a UsageError if the checkpoint does not fit this replica. It changes nothing."""
        if self.open_blocks:
            raise UsageError(
                "the weights would be undone; leave the block of shared_weights() first"
            )
        check_fits(self.replica, state)
        if lossy := self.optimizer._lossy:
            lossy.check_fits(state["optimizer"].get(KEY))
        self.batch_iterator.check_can_load(self._data_position(state["ranks"]))

    def load(self, state: dict[str, Any]) -> None:
        """Loads a checkpoint's state, which cannot be used again afterwards."""
        ranks, before = state["ranks"], random_state()
        self.steps = state["steps"]
        self.optimizer.zero_grad()
        was_saved = self._group.rank < len(ranks)
        if was_saved:
            state["module"] |= ranks[self._group.rank]["extra"]
        common = state["optimizer"].pop(KEY, None)
        load_state(self.replica, state)
        if lossy := self.optimizer._lossy:
            parts = {rank: each.get(KEY, {}) for rank, each in enumerate(ranks)}
            lossy.load_state_dict(common | {"ranks": parts} if common else lossy.fresh())
        self.optimizer.state = self.replica.optimizer.state  # tells the wrapper that it is new
        self.batch_iterator.load_state_dict(self._data_position(ranks))
        set_random_state(ranks[self._group.rank]["random"] if was_saved else before)

    def close(self) -> None:
        self.optimizer.close()
