"""Serves as one device's backend in a group such as "cpu:gradwire,cuda:nccl".

torch keeps its own process group there, and hands each call to the backend of its tensors' device.
A backend can be written in Python from torch 2.14 on.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gradwire.backend.dispatch import Call
from gradwire.backend.group import GradwireGroup
from gradwire.backend.operands import tensors_in
from gradwire.backend.untraced import untraced

_Backend: Any = torch._C._distributed_c10d.Backend

# The `c10d` operator that ends in each method of a backend.
_OPERATORS = {
    "allreduce": "allreduce_",
    "allreduce_coalesced": "allreduce_coalesced_",
    "broadcast": "broadcast_",
    "reduce": "reduce_",
    "barrier": "barrier",
    "monitored_barrier": "monitored_barrier_",
    "allgather": "allgather_",
    "allgather_coalesced": "allgather_coalesced_",
    "all_gather_single": "_allgather_base_",
    "all_gather_single_coalesced": "allgather_into_tensor_coalesced_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_single": "_reduce_scatter_base_",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced_",
    "gather": "gather_",
    "gather_single": "gather_into_tensor_",
    "scatter": "scatter_",
    "alltoall": "alltoall_",
    "all_to_all_single": "alltoall_base_",
    "send": "send",
    "recv": "recv_",
    "recv_anysource": "recv_any_source_",
}
# The operators' arguments that a backend gets in one object of options.
_FROM_OPTIONS: dict[str, Callable[[Any], object]] = {
    "reduce_op": lambda options: options.reduceOp.boxed(),
    "root_rank": lambda options: options.rootRank,
    "async_op": lambda options: options.asyncOp,
    "timeout": lambda options: options.timeout // timedelta(milliseconds=1),
}
_UNUSED = ("process_group", "sparse_indices", "root_tensor", "tensor", "device_ids", "config")


class DeviceBackend(_Backend):  # type: ignore[misc]
    """Passes each call to the router of a group of its own. Observers have seen it already."""

    def __init__(self, group: GradwireGroup) -> None:
        super().__init__(group.rank(), group.size())
        self.group = group

    def getBackendName(self) -> str:
        return "gradwire"

    @property
    def options(self) -> Any:
        return self.group._direct.options

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, since the count of calls starts at 0 on every rank."""

    def _get_sequence_number_for_group(self) -> int:
        return self.group._get_sequence_number_for_group()

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.set_timeout(timeout)

    def shutdown(self) -> None:
        self.group.shutdown()

    def abort(self) -> None:
        self.group.abort()


def _method(name: str, operator: str) -> Callable[..., Any]:
    """Returns the backend's method `name`, which rebuilds the call of `operator` behind it."""
    schema = getattr(torch.ops.c10d, operator).default._schema
    names = [each.name for each in schema.arguments if each.name not in _UNUSED]
    has_options = not _FROM_OPTIONS.keys().isdisjoint(names)

    def method(self: DeviceBackend, *args: Any) -> dist.Work | None:
        router, given = self.group._router, [*args]
        options = given.pop(0 if "barrier" in name else -1) if has_options else None
        arguments = {
            each: _FROM_OPTIONS[each](options) if each in _FROM_OPTIONS else given.pop(0)
            for each in names
        }
        self.group._check_call(args[:1] if name != "send" else (), args)
        if router.skips(operator, args[0]) or any(each.is_sparse for each in tensors_in(args)):
            return getattr(self.group._direct, name)(*args)  # type: ignore[no-any-return]
        if name == "monitored_barrier":  # Gloo's method takes a timeout in place of the options
            args = args[0].timeout, *args[1:]
        return router.run(Call(operator, arguments, lambda _: getattr(router.gloo, name)(*args)))

    return untraced(method)


for _name, _operator in _OPERATORS.items():
    if hasattr(torch.ops.c10d, _operator):
        setattr(DeviceBackend, _name, _method(_name, _operator))
