"""Sends the group's collectives through PyTorch's dispatcher, where observers can see them.

A collective of Gloo's is a `c10d` operator. It passes the profiler, dispatch modes and any
`BackendSelect` kernel, and ends in a CPU kernel that calls the group's C++ backend. The engine is
not such a backend, and replacing the CPU kernels would put Python in the way of every other group.

So our kernels are registered for a dispatch key that nothing else uses, and that comes after all
observers and before the CPU. The group switches that key on, for its own thread, while it calls
the operator. Calls on other groups never reach Python.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from gradwire.backend import messages, patches
from gradwire.backend.untraced import untraced
from gradwire.backend.work import PythonWork

_KEY_NAME = "FPGA"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)

# Every collective operator of torch 2.11 to 2.14.
_OPERATORS = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "barrier",
    "monitored_barrier_",
    "allgather_",
    "allgather_coalesced_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "reduce_",
    "gather_",
    "gather_into_tensor_",
    "scatter_",
    "alltoall_",
    "alltoall_base_",
)


@dataclass(frozen=True, slots=True)
class Call:
    """Describes one call of a `c10d` operator."""

    operator: str
    # Keyed by their names in the operator's schema, and in the schema's order.
    arguments: dict[str, Any]
    # Runs torch's own kernel, unseen by observers, on the process group that it is given.
    run_on: Callable[[dist.ProcessGroup], dist.Work | None]


class _LatestWorks(threading.local):
    """Remembers the native work that this thread's kernel last returned, and its Python work."""

    works: tuple[dist.Work, PythonWork] | None = None


_latest = _LatestWorks()


def is_dispatching() -> bool:
    """Returns whether this thread is between one of the group's methods and our kernel."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_KEY)


def _set_dispatching(on: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, on)


class Dispatching:
    """Sends `c10d` operators on our groups to our kernels, for the duration of a `with` block."""

    def __enter__(self) -> "Dispatching":
        # An observer or a signal handler may make a call inside another.
        self._outer = is_dispatching(), _latest.works
        _latest.works = None
        _set_dispatching(True)
        return self

    def __exit__(self, *_: object) -> None:
        was_dispatching, _latest.works = self._outer
        _set_dispatching(was_dispatching)

    def python_work(self, returned: Any) -> Any:
        """Returns the Python work behind the native work `returned`, which lacks some methods.

        Anything else, such as a work that a dispatch mode made up, is returned unchanged.
        """
        works = _latest.works
        return works[1] if works and works[0] is returned else returned


class _Kernel:
    """Hands one operator's calls to the group that they are for."""

    def __init__(self, name: str) -> None:
        self._name, self._operator = name, getattr(torch.ops.c10d, name).default
        schema = self._operator._schema
        self._defaults = {argument.name: argument.default_value for argument in schema.arguments}
        self._return_count = len(schema.returns)

    @untraced
    def run(self, keys: DispatchKeySet, *args: Any) -> Any:
        """Passes one call to its group's router, and returns what the operator's schema lists."""
        arguments = self._defaults | dict(zip(self._defaults, args, strict=False))
        keys = keys.remove(_KEY)
        router = getattr(dist.ProcessGroup.unbox(arguments["process_group"]), "_router", None)
        # An observer may use another group, and meta tensors have nothing to exchange.
        if router is None or keys.has(DispatchKey.Meta) or router.skips(self._name, args[0]):
            return self._operator.redispatch(keys, *args)
        call = Call(self._name, arguments, partial(self._run_on, keys, arguments))
        was_dispatching = is_dispatching()
        try:
            _set_dispatching(False)  # the engine's own tensor operations are ordinary ones
            work = router.run(call)
        finally:
            _set_dispatching(was_dispatching)
        if work is None:
            return None
        native = work.native()
        _latest.works = native, work
        return native.boxed() if self._return_count == 1 else (args[0], native.boxed())

    def _run_on(
        self, keys: DispatchKeySet, arguments: dict[str, Any], group: dist.ProcessGroup
    ) -> dist.Work | None:
        """Runs torch's own kernel with the same arguments, but on `group`."""
        changed: dict[str, Any] = {"process_group": group.boxed()}
        if self._name == "_allgather_base_":
            # NCCL takes any shapes here, and torch relies on that unless the backend is "gloo".
            tensors = {name: arguments[name] for name in ("output_tensor", "input_tensor")}
            changed |= {name: t.view(-1) for name, t in tensors.items() if t.is_contiguous()}
        args = (arguments | changed).values()
        returned = self._operator.redispatch(keys, *args)
        if not self._return_count:
            return None
        return dist.Work.unbox(returned if self._return_count == 1 else returned[1])


def _register() -> list[torch.library.Library]:
    """Registers our kernel for collectives and messages, and lets other operators skip our key."""
    kernels, others = torch.library.Library("c10d", "IMPL"), torch.library.Library("_", "IMPL")
    for name in (*_OPERATORS, *messages.OPERATORS):
        if hasattr(torch.ops.c10d, name):
            kernels.impl(name, _Kernel(name).run, _KEY_NAME, with_keyset=True)
    # An observer may compute with tensors while the key is on.
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    return [kernels, others]


# A library's kernels are removed when it is collected.
_libraries = _register()

# The keys that an all-reduce of a plain CPU tensor passes, and their aliases.
_KEYS_BEFORE_CPU = ("BackendSelect", "ADInplaceOrView", "AutogradCPU", "Autograd", "AutocastCPU")
_OBSERVING_KERNELS = frozenset(f"c10d/allreduce_/{key}" for key in (*_KEYS_BEFORE_CPU, "CPU"))
# torch.library lists its kernels in a set. Asking the dispatcher takes as long as a short
# all-reduce, so that is done only once, for kernels that were registered from C++.
_python_kernels = torch.library._impls
_has_native_observer = any(
    torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", key)
    and f"c10d/allreduce_/{key}" not in _python_kernels
    for key in _KEYS_BEFORE_CPU
)
_profiler_enabled = torch._C._autograd._profiler_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_function_transform = torch._C._are_functorch_transforms_active


def all_reduce_is_observed() -> bool:
    """Returns whether anything would see an all-reduce of a plain CPU tensor in the dispatcher."""
    return bool(
        _profiler_enabled()
        or _count_dispatch_modes()
        or is_in_torch_dispatch_mode()  # pre-dispatch modes are on a stack of their own
        or _in_function_transform()
        or not _OBSERVING_KERNELS.isdisjoint(_python_kernels)
        or _has_native_observer
        or patches.execution_traces
    )
