"""The strategy `simple`: rank 0 averages all gradients once the backward pass is over."""

from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.algorithms.steps import steps_of
from gradwire.comm.group import host_of
from gradwire.comm.reducer import Reducer
from gradwire.comm.run_steps import run_steps
from gradwire.training.comm_context import CommContext
from gradwire.training.plan import Plan
from gradwire.training.strategies.allreduce import AllReduce
from gradwire.training.strategies.base import Round
from gradwire.training.tensors import wire_for


class Simple(AllReduce):
    """Each worker sums its devices, and the first averages the workers. Nothing overlaps."""

    def __init__(
        self, context: CommContext, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        super().__init__(context, optimizer, named, plan)
        devices, inside = context.workers
        self._firsts = range(0, context.comm.size, devices)
        workers = [[*range(first, first + devices)] for first in self._firsts]
        self._place = host_of(workers, context.comm.rank)
        self._worker = context.among(workers[self._place]) if devices > 1 else None
        self._inside = parse_spec(inside, devices)

    def _is_due(self, round_: Round) -> bool:
        return False

    def _average(self, bucket: int) -> None:
        comm, worker, flat = self.context.comm, self._worker, self._flats[bucket]
        flat.div_(comm.size)  # first, as the sum might not fit 16 bits
        if worker:
            everyone = [[*range(worker.size)]]
            Reducer(worker, self._inside.pick(len(flat)), everyone, lambda: worker).all_reduce(flat)
        if comm.rank in self._firsts:
            steps = steps_of("simple", self._place, len(self._firsts), len(flat))
            with comm.on_the_wire(flat, wire_for(self._plan.wire_dtype, flat.dtype)) as carried:
                run_steps(comm, self._firsts, steps, carried, "sum")
        if worker:
            worker.broadcast(flat, 0)
