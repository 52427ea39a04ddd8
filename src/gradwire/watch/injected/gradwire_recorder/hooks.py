"""Hooks the recorder into torch: collectives, waits, backward passes, optimizers and data loaders.

Every hook calls torch's own function with the same arguments, and returns what that returns.
"""

import _sitebuiltins
import functools
import itertools
import os
import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch.autograd import profiler, profiler_legacy
from torch.optim import optimizer as optimizers
from torch.utils.data import dataloader

from .call_sites import site_and_role
from .guard import guarded
from .profiling import call_annotation
from .rank import Rank, launcher_rank
from .step_log import CallId

# The name that reports use for each operator, and the argument that holds one rank's input. DDP
# calls its process group from C++, so the dispatcher is the one place that sees every collective.
_OPERATORS = {
    "allreduce_": ("allreduce", 0),
    "allreduce_coalesced_": ("allreduce", 0),
    "broadcast_": ("broadcast", 0),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "allgather_": ("allgather", 1),
    "allgather_coalesced_": ("allgather", 1),
    "_allgather_base_": ("allgather", 1),
    "allgather_into_tensor_coalesced_": ("allgather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "gather_into_tensor_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "alltoall_": ("alltoall", 1),
    "alltoall_base_": ("alltoall", 1),
    "send": ("send", 0),
    "recv_": ("recv", 0),
}
_BELOW_OBSERVERS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_META = torch._C.DispatchKey.Meta
_RESULT = object()
_MOST_BATCH_PARTS = 64

# The recorder of this process. A forked child gets a new one.
rank: Rank
# A library's kernels are removed when it is collected.
_libraries: list[torch.library.Library] = []
_forward_hook: Any = None
_job_compiles = False


def _untraced(function: Any, with_callees: bool = True) -> Any:
    """Keeps torch.compile from tracing `function`, and unless told otherwise, all that it calls."""
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if with_callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def _outside_graphs(function: Any) -> Any:
    """Makes compiled code call `function` as it is, which ends the graph there.

    That is only for places where the graph ends anyway, such as an optimizer's step.
    """
    function.__dict__["_torchdynamo_disable"] = True
    return _untraced(function)


def _wrap(owner: Any, name: str, before: Callable[..., Any], after: Callable[[Any], None]) -> Any:
    """Makes `owner.name` call `before` first. Unless that returns None, `after` is called last.

    `after` gets what `before` returned, or if that is `_RESULT`, what the function returned.
    """
    original = getattr(owner, name)
    _untraced(before), _untraced(after)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # The compiler traces through a wrapper that it meets, and must find nothing else in it.
        token = None if torch.compiler.is_dynamo_compiling() else before(args, kwargs)
        result = None
        try:
            result = original(*args, **kwargs)
            return result
        finally:
            if token is not None:
                after(result if token is _RESULT else token)

    setattr(owner, name, _untraced(wrapper, with_callees=False))
    return wrapper


def _tensors(value: Any) -> list[torch.Tensor]:
    """Returns an operator's input, which is a tensor, a list of them or a list of such lists."""
    if not isinstance(value, list):
        return [value]
    return [t for each in value for t in each] if value and isinstance(value[0], list) else value


@functools.lru_cache(4096)
def _describe_input(count: int, dtype: torch.dtype) -> str:
    return f"{count} x {str(dtype).removeprefix('torch.')}"


@guarded
def _describe_call(name: str, inputs: Any, group: Any, peer: int | None) -> tuple[CallId, int]:
    """Returns the identity of a collective that is about to start, and the bytes of its input."""
    op, count, first = _OPERATORS[name][0], 0, None
    for tensor in _tensors(inputs):
        if not tensor.is_sparse:
            count, first = count + tensor.numel(), tensor if first is None else first
    what, width = "", 0
    if first is not None:
        dtype = first.dtype
        # NCCL can gather a list of tensors whose sizes differ between the ranks.
        may_differ = name == "allgather_" and not first.is_cpu
        what, width = "" if may_differ else _describe_input(count, dtype), dtype.itemsize
    key = rank.group_key(dist.ProcessGroup.unbox(group), op, peer)
    role = "model" if op in ("send", "recv", "alltoall") else ""
    return rank.begin_call(op, key, what, role, width), count * width


def _kernel(name: str, op: str, inputs_at: int | None) -> Callable[..., Any]:
    """Returns a kernel that records an operator's call, and passes it on to torch's own."""
    operator = getattr(torch.ops.c10d, name).default
    group_at = [each.name for each in operator._schema.arguments].index("process_group")
    has_peer = name in ("send", "recv_")

    def kernel(keys: Any, *args: Any) -> Any:
        keys = keys & _BELOW_OBSERVERS
        inputs, peer = [] if inputs_at is None else args[inputs_at], args[2] if has_peer else None
        # The compiler calls operators with meta tensors.
        described = None if keys.has(_META) else _describe_call(name, inputs, args[group_at], peer)
        if described is None:
            return operator.redispatch(keys, *args)
        log = rank.log
        start = log.block()
        try:
            if not rank.profiler.is_running:
                return operator.redispatch(keys, *args)
            with call_annotation(op, *described):
                return operator.redispatch(keys, *args)
        finally:
            log.launched(op, described[1], described[0], start)

    return _untraced(kernel)  # type: ignore[no-any-return]


def _wait_tensor_kernel(keys: Any, tensor: torch.Tensor) -> Any:
    """Records the wait for a functional collective, which happens in C++."""
    start = None if keys.has(_META) else rank.log.block()
    try:
        wait = torch.ops._c10d_functional.wait_tensor.default
        return wait.redispatch(keys & _BELOW_OBSERVERS, tensor)
    finally:
        if start is not None:
            rank.log.waited(start)


def _hook_wait(work_class: Any) -> None:
    """Times the `wait` method of a class of works."""
    original = work_class.wait

    # torch takes any other name or signature for an override, which it would call without end.
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        start = rank.log.block()
        try:
            return original(self, *args, **kwargs)
        finally:
            if start is not None:
                rank.log.waited(start)

    work_class.wait = _outside_graphs(wait)


@guarded
def _hook_collectives() -> None:
    """Registers the kernels, once. A process that joins no group never pays for them."""
    if _libraries:
        return
    _libraries.extend(torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional"))
    for name, (op, inputs_at) in _OPERATORS.items():
        if hasattr(torch.ops.c10d, name):
            _libraries[0].impl(
                name, _kernel(name, op, inputs_at), "BackendSelect", with_keyset=True
            )
    kernel = _untraced(_wait_tensor_kernel)
    _libraries[1].impl("wait_tensor", kernel, "BackendSelect", with_keyset=True)
    # A backend that is written in Python has works of its own.
    works = [dist.Work]
    for work in works:
        works += work.__subclasses__()
        if "wait" in vars(work):
            _hook_wait(work)
    # DDP broadcasts its buffers before each forward pass, and waits for that in C++.
    _wrap(dist, "_broadcast_coalesced", lambda *_: rank.log.block(), lambda at: rank.log.waited(at))


@guarded
def _before_init(_: object, kwargs: dict[str, Any]) -> bool:
    place = kwargs.get("rank", -1), kwargs.get("world_size", -1)
    is_given = all(type(each) is int for each in place) and 0 <= place[0] < place[1]
    # Without either, the rank is known only once the group is made.
    if is_given or launcher_rank():
        rank.announce("joining", place if is_given else None)
    return True


def _after_init(_: object) -> None:
    if dist.is_initialized():
        rank.joined()
        _hook_collectives()


def _before_destroy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
    if next(iter([*args, *kwargs.values()]), None) not in (None, dist.group.WORLD):
        return None
    rank.process["leaving"] = True
    rank.finish()
    return True


def _after_destroy(_: object) -> None:
    rank.process["leaving"] = False


@guarded
def _before_backward(*_: object) -> bool | None:
    if not rank.log.enter("compute"):
        return None
    rank.log.backward_site = site_and_role(sys._getframe())[0]
    return True


@guarded
def _after_loading(batch: object) -> None:
    """Counts the elements of a batch. It looks only into plain containers, and so runs no code."""
    parts = [batch]
    for part in itertools.islice(parts, _MOST_BATCH_PARTS):
        if type(part) is torch.Tensor:
            rank.log.batch_elements += part.numel()
        elif type(part) in (list, tuple):
            parts += part[:_MOST_BATCH_PARTS]  # type: ignore[index]
        elif isinstance(part, dict | UserDict):
            held = part if isinstance(part, dict) else vars(part).get("data", {})
            parts += itertools.islice(dict.values(held), _MOST_BATCH_PARTS)
    rank.log.leave()


@guarded
def _watch_for_forward() -> None:
    """Has the next module's call mark the start of a forward pass. Later calls cost nothing."""
    global _forward_hook
    # torch.compile warns about global hooks, and recompiles when they change.
    if _forward_hook is None and not _job_compiles:
        _forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(_on_forward)


def _stop_watching_for_forward() -> None:
    global _forward_hook
    hook, _forward_hook = _forward_hook, None
    if hook:
        hook.remove()


def _on_forward(*_: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and rank.log.forward_begins() is not False:
        _stop_watching_for_forward()


def _before_compile(*_: object) -> None:
    global _job_compiles
    _job_compiles = True
    _stop_watching_for_forward()


def _before_step(optimizer: Any, *_: object) -> None:
    rank.note_optimizer(optimizer)
    rank.log.optimizer_begins(id(optimizer))


def _after_step(optimizer: Any, *_: object) -> None:
    rank.log.optimizer_ends(id(optimizer))


@guarded
def _before_profiling(args: tuple[Any, ...], _: object) -> None:
    if getattr(args[0], "enabled", True):
        rank.profiler.stand_aside()


def _before_exit(args: tuple[Any, ...], _: object) -> None:
    rank.exit_code = args[0] if args else None


def _new_rank() -> None:
    global rank
    rank = Rank(os.environ["GRADWIRE_WATCH"], _watch_for_forward)


def _after_fork() -> None:
    rank.detach()
    os.environ.setdefault("GRADWIRE_WATCH", rank._folder)
    was_profiling = rank.profiler.is_running
    _new_rank()
    if was_profiling:
        rank.profiler.mute()


def attach() -> None:
    """Installs the hooks. It is called once, right after torch has been imported."""
    _new_rank()
    os.register_at_fork(after_in_child=guarded(_after_fork))

    def nothing(_: object) -> None:
        pass

    def leave(_: object) -> None:
        rank.log.leave()

    for name, before, after in (
        ("init_process_group", _before_init, _after_init),
        ("destroy_process_group", _before_destroy, _after_destroy),
    ):
        original, wrapper = getattr(dist, name), _wrap(dist, name, before, after)
        for module in (dist.distributed_c10d, dist.device_mesh):
            if getattr(module, name, None) is original:
                setattr(module, name, wrapper)
    _wrap(torch.autograd, "_engine_run_backward", _before_backward, leave)
    for owner, name in (
        (dataloader.DataLoader, "__iter__"),
        (dataloader._BaseDataLoaderIter, "__next__"),
    ):
        _wrap(owner, name, lambda *_: _RESULT if rank.log.enter("data") else None, _after_loading)
    _wrap(optimizers.Optimizer, "__init__", lambda *_: rank.log.use_boundary("optimizer"), nothing)
    optimizers.register_optimizer_step_pre_hook(_outside_graphs(_before_step))
    optimizers.register_optimizer_step_post_hook(_outside_graphs(_after_step))
    for user_of_profiler, name in (
        (torch.profiler.profile, "__init__"),
        (profiler.profile, "_prepare_trace"),
        (profiler_legacy.profile, "__enter__"),
        (profiler.emit_nvtx, "__enter__"),
        (profiler.emit_itt, "__enter__"),
        (torch.cuda.CUDAGraph, "capture_begin"),
    ):
        _wrap(user_of_profiler, name, _before_profiling, nothing)
    _wrap(torch, "compile", _before_compile, nothing)
    _wrap(sys, "exit", _before_exit, nothing)
    _wrap(_sitebuiltins.Quitter, "__call__", lambda args, _: _before_exit(args[1:], None), nothing)
    # A rank that hangs before it joins the group can be shown only if it reports from now on.
    if launcher_rank():
        rank.announce("loading")
