"""A replica at work on one rank: its steps, and its state."""

from typing import Any

from gradwire.comm.group import Group
from gradwire.errors import UsageError
from gradwire.plan.plan import Plan
from gradwire.sync.optimizer import DistributedOptimizer
from gradwire.sync.replica import Replica, random_state, set_random_state
from gradwire.sync.stepping import Stepper


class Trainer(Stepper):
    def __init__(
        self, replica: Replica, group: Group, plan: Plan, devices: int, inside: str
    ) -> None:
        if not isinstance(replica, Replica):
            raise UsageError(f"model_creator returned {type(replica).__name__}; return a Replica")
        super().__init__(replica)
        self._group = group
        self.optimizer = DistributedOptimizer._among(
            group, replica.optimizer, replica.module, plan, devices, inside
        )
        self.timeline = self.optimizer._links.timeline

    def clip(self, max_norm: float) -> None:
        self.optimizer.clip_grad_norm_(max_norm)

    def optimizer_states(self) -> list[dict[str, Any]]:
        return [*self.optimizer._strategy.held_state().values()]

    def exchange(self) -> None:
        self.optimizer.zero_grad()
        self.optimizer._strategy.warm_up()

    def own_state(self) -> dict[str, Any]:
        """What differs from rank to rank."""
        return {"random": random_state(), "data": self.feed.place()}

    def common_state(self) -> dict[str, Any]:
        """Once the optimizer's state has been consolidated."""
        replica = self.replica
        return {
            "steps": self.steps,
            "module": replica.module.state_dict(),
            "optimizer": {"type": type(replica.optimizer).__name__, **self.optimizer.state_dict()},
            "scheduler": replica.scheduler
            and {"type": type(replica.scheduler).__name__, "state": replica.scheduler.state_dict()},
        }

    def _place_in(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        if len(ranks) == self._group.size:
            return dict(ranks[self._group.rank]["data"])
        # As many batches of the pass have been used in all, but the ranks deal them anew.
        place = ranks[0]["data"]
        taken = place["taken"] * len(ranks) // self._group.size
        return {"epoch": place["epoch"], "taken": taken, "at_start": None}

    def check_fits(self, state: dict[str, Any]) -> None:
        """Before anything is loaded, so that a wrong checkpoint changes nothing."""
        replica, saved = self.replica, state["optimizer"]
        ours, theirs = (
            {
                **{f"{name} as": [*getattr(each, "shape", ())] for name, each in weights.items()},
                "the optimizer": kind,
                "parameter groups of": [len(group["params"]) for group in groups],
                "the scheduler": scheduler or "none",
            }
            for weights, kind, groups, scheduler in (
                (
                    replica.module.state_dict(),
                    type(replica.optimizer).__name__,
                    replica.optimizer.param_groups,
                    replica.scheduler and type(replica.scheduler).__name__,
                ),
                (
                    state["module"],
                    saved["type"],
                    saved["param_groups"],
                    (state["scheduler"] or {}).get("type"),
                ),
            )
        )
        for what in ours | theirs:
            if ours.get(what) != theirs.get(what):
                raise UsageError(
                    f"the checkpoint has {what} {theirs.get(what, 'missing')}, and the replica "
                    f"{ours.get(what, 'missing')}; restore into the model that saved it"
                )
        self.feed.check_reachable(self._place_in(state["ranks"]))

    def load(self, state: dict[str, Any]) -> None:
        replica, ranks, before = self.replica, state["ranks"], random_state()
        self.steps = state["steps"]
        self.optimizer.zero_grad()
        replica.module.load_state_dict(state["module"])
        self.optimizer.load_state_dict({k: v for k, v in state["optimizer"].items() if k != "type"})
        if replica.scheduler:
            replica.scheduler.load_state_dict(state["scheduler"]["state"])
        self.feed.go_to(self._place_in(ranks))
        known = self._group.rank < len(ranks)
        set_random_state(ranks[self._group.rank]["random"] if known else before)

    def close(self) -> None:
        self.optimizer._close()
