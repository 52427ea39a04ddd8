"""Saves and loads what the lossy options add to an optimizer's state.

That is each rank's error feedback, and for `diloco` the outer optimizer and each worker's own
weights and inner state. In a state dict it all stands under `KEY`.
"""

import io
import warnings
import zlib
from typing import Any

import torch

from gradwire.training.comm_context import CommContext
from gradwire.training.error_feedback import ErrorFeedback
from gradwire.training.plan import Plan
from gradwire.training.strategies.diloco import DiLoCo

KEY = "gradwire"


def _gather(context: CommContext, own: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Returns every rank's tree of tensors and plain values, on the CPU."""
    torch.save(own, file := io.BytesIO())
    comm, gathered = context.comm, {}
    for root, length in enumerate(context.calls.gather_json(file.tell())):
        if root == comm.rank:
            data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(comm.device)
        else:
            data = torch.empty(length, dtype=torch.uint8, device=comm.device)
        comm.broadcast(data, root)
        gathered[root] = torch.load(io.BytesIO(data.cpu().numpy().data), "cpu", weights_only=True)
    return gathered


class LossyState:
    """Holds a wrapper's error feedback and its `diloco`, of which either may be None."""

    def __init__(
        self,
        context: CommContext,
        feedback: ErrorFeedback | None,
        diloco: DiLoCo | None,
        plan: Plan,
        lengths: list[int],
    ) -> None:
        """Takes, in `lengths`, the number of elements of each trainable parameter."""
        self._context, self._feedback, self._diloco = context, feedback, diloco
        # All that decides which elements a block's number stands for.
        cut = plan.strategy, plan.bucket_bytes, plan.sync_every, plan.overlap_steps, lengths
        self._blocks = zlib.crc32(repr(cut).encode())
        # All ranks' parts, from `consolidate` until the next step.
        self.gathered: dict[int, dict[str, Any]] | None = None

    def common(self) -> dict[str, Any]:
        """Returns the part that is the same on all ranks."""
        diloco = self._diloco
        outer = diloco.outer.state_dict() if diloco and diloco.is_running else None
        return {"hosts": self._context.hosts, "blocks": self._blocks, "outer": outer}

    def own(self, whole_worker: bool) -> dict[str, Any]:
        """Returns this rank's part.

        Only a worker's first rank includes the worker's state, unless `whole_worker` is set.
        """
        self._context.finish()
        diloco, part = self._diloco, {}
        if self._feedback:
            part["feedback"] = self._feedback.state_dict()
        saves_worker = diloco and (whole_worker or diloco.worker[0] == self._context.comm.rank)
        if diloco and saves_worker and diloco.is_running:
            part["worker"] = diloco.worker_state()
        return part

    def consolidate(self) -> None:
        """Gathers all ranks' parts on every rank. It is a collective call."""
        context, own = self._context, self.own(whole_worker=False)
        context.compare("consolidate_state_dict()")
        self.gathered = context.run("consolidate", lambda: _gather(context, own))

    def state_dict(self) -> dict[str, Any]:
        ranks = self.gathered or {self._context.comm.rank: self.own(whole_worker=True)}
        return {**self.common(), "ranks": ranks}

    def fresh(self) -> dict[str, Any]:
        """Returns a state with no errors, in which `diloco` starts from the module's weights."""
        return {"hosts": [], "blocks": None, "outer": None, "ranks": {}}

    def check_fits(self, state: dict[str, Any] | None) -> None:
        if self._diloco and state and state["outer"]:
            self._diloco.outer.check_fits(state["outer"])

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Loads as much as holds for these ranks. None stands for a state that had none of it."""
        context, diloco, self.gathered = self._context, self._diloco, None
        context.finish()
        ranks = state["ranks"] if state else {}
        same_hosts = state and [*map(list, state["hosts"])] == context.hosts
        if same_hosts and context.comm.rank not in ranks:
            warnings.warn(
                f"the optimizer's state lacks the part of rank {context.comm.rank}, so training "
                "will not go on exactly as it would have; call consolidate_state_dict() on every "
                "rank before state_dict(), or save and load a state on each rank",
                stacklevel=2,
            )
        if self._feedback:
            fits = state and same_hosts and state["blocks"] == self._blocks
            own = ranks.get(context.comm.rank, {}) if fits else {}
            self._feedback.load_state_dict(own.get("feedback"))
        if diloco and state:
            # A worker that was not saved goes on from the first that was.
            order = sorted(ranks, key=lambda r: (not (same_hosts and r in diloco.worker), r))
            diloco.load(state["outer"], [ranks[r]["worker"] for r in order if "worker" in ranks[r]])
