"""Implements the strategy `simple`: rank 0 averages all gradients after the backward pass."""

from torch import Tensor
from torch.optim import Optimizer

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.comm.algorithms.steps import steps_of
from gradwire.comm.base import Finish, finished
from gradwire.comm.reducer import Reducer
from gradwire.comm.run_steps import run_steps
from gradwire.training.comm_context import CommContext
from gradwire.training.plan import Plan
from gradwire.training.strategies.allreduce import AllReduce
from gradwire.training.strategies.base import Round
from gradwire.training.tensors import wire_dtype


class Simple(AllReduce):
    """Sums the devices of each worker, and then averages the workers on rank 0, without overlap.

    Only a worker's leader, which is its first rank, communicates with other workers. With a
    quantised wire type, hosts take the place of workers.
    """

    _owners = 1

    def __init__(
        self, context: CommContext, optimizer: Optimizer, named: dict[str, Tensor], plan: Plan
    ) -> None:
        super().__init__(context, optimizer, named, plan)
        devices, inside = context.workers
        self._leaders = range(0, context.comm.size, devices)
        self._worker_index = context.comm.rank // devices
        first = self._leaders[self._worker_index]
        self._worker = context.subgroup([*range(first, first + devices)]) if devices > 1 else None
        self._inside = parse_spec(inside, devices)

    def _is_bucket_ready(self, round_: Round) -> bool:
        return False

    def _start_averaging(self, bucket: int) -> Finish:
        if self.feedback:
            return super()._start_averaging(bucket)
        comm, worker, flat = self.context.comm, self._worker, self._flats[bucket]
        flat.div_(comm.size)  # first, as the sum might not fit 16 bits
        if worker:
            everyone = [[*range(worker.size)]]
            Reducer(worker, self._inside.pick(len(flat)), everyone, lambda: worker).all_reduce(flat)
        if comm.rank in self._leaders:
            steps = steps_of("simple", self._worker_index, len(self._leaders), len(flat))
            with comm.on_the_wire(flat, wire_dtype(self.wire, flat.dtype)) as carried:
                run_steps(comm, self._leaders, steps, carried, "sum")
        if worker:
            worker.broadcast(flat, 0)
        return finished
