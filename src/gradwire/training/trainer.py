"""A replica at work on one rank: its steps, and its state."""

from collections.abc import Callable
from typing import Any

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.training.checkpoint.state import check_fits, extra_state, load_state, state_of
from gradwire.training.comm_context import Workers
from gradwire.training.optimizer import DistributedOptimizer
from gradwire.training.plan import Plan
from gradwire.training.replica import Replica, random_state, set_random_state
from gradwire.training.stepper import Stepper

_HELD = ("module", "optimizer", "batches")


class Trainer(Stepper):
    def __init__(
        self, replica: Replica, group: Group, plan: Plan, devices: int, inside: str
    ) -> None:
        if not isinstance(replica, Replica):
            raise UsageError(f"model_creator returned {type(replica).__name__}; return a Replica")
        super().__init__(replica)
        self._group = group
        self.optimizer = DistributedOptimizer._among(
            group, replica.optimizer, replica.module, plan, Workers(devices, inside)
        )
        self.recorder = self.optimizer._context.recorder

    def clip(self, max_norm: float) -> None:
        self.optimizer.clip_grad_norm_(max_norm)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [*self.optimizer._strategy.held_state().values()]

    def exchange(self) -> None:
        self.optimizer.zero_grad()
        self.optimizer._strategy.warm_up()

    def apply(self, function: Callable[[Replica], object]) -> object:
        """Training holds on to some of the replica's fields, and would ignore new ones."""
        replica, before = self.replica, dict(vars(self.replica))
        try:
            value = function(replica)
        finally:
            replaced = [name for name in _HELD if getattr(replica, name) is not before[name]]
            if replaced:  # all of them, as a new scheduler may be for the new optimizer
                vars(replica).update(before)
        if replaced:
            raise UsageError(
                f"a replica's {replaced[0]} cannot be replaced once training has started; change "
                "it in place, or save a checkpoint and restore it into a new DistributedSGD"
            )
        return value

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        return {
            "random": random_state(),
            "data": self.batch_iterator.place(),
            "extra": extra_state(self.replica),
        }

    def common_state(self) -> dict[str, Any]:
        """Once the optimizer's state has been consolidated."""
        return {"steps": self.steps, **state_of(self.replica, self.optimizer)}

    def _place_in(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        if len(ranks) == self._group.size:
            return dict(ranks[self._group.rank]["data"])
        # As many batches of the pass have been used in all, but the ranks deal them anew.
        place = ranks[0]["data"]
        taken = place["taken"] * len(ranks) // self._group.size
        return {"epoch": place["epoch"], "taken": taken, "at_start": None}

    def check_fits(self, state: dict[str, Any]) -> None:
        """Before anything is loaded, so that a wrong checkpoint changes nothing."""
        check_fits(self.replica, state)
        self.batch_iterator.check_reachable(self._place_in(state["ranks"]))

    def load(self, state: dict[str, Any]) -> None:
        """Loads a checkpoint's state, which cannot be used again afterwards."""
        ranks, before = state["ranks"], random_state()
        self.steps = state["steps"]
        self.optimizer.zero_grad()
        known = self._group.rank < len(ranks)
        if known:
            state["module"] |= ranks[self._group.rank]["extra"]
        load_state(self.replica, self.optimizer, state)
        self.batch_iterator.go_to(self._place_in(ranks))
        set_random_state(ranks[self._group.rank]["random"] if known else before)

    def close(self) -> None:
        self.optimizer._close()
