"""Applies the plan of `watch --plan` to the job: its backend, bucket size and wire type.

Unlike the recorder, this must never fail quietly, since all ranks have to make the same change.
What cannot be applied ends the job before its first update.
"""

import contextlib
import functools
import importlib
import inspect
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

# How long a rank that has refused waits for `watch` to end the job.
_WAIT_SECONDS = 30
_BITS = {"int8": 8, "int4": 4}


def _tell(kind: str, text: str) -> bool:
    """Leaves a line for `watch`, and returns whether there is one on this host to read it."""
    with contextlib.suppress(OSError), Path(os.environ["GRADWIRE_WATCH"], "plan").open("a") as file:
        file.write(json.dumps([kind, text]) + "\n")
        return True
    return False


def _refuse(reason: str) -> NoReturn:
    """Ends the job without an exception, which the job could catch or answer with a checkpoint."""
    if _tell("refused", reason):
        time.sleep(_WAIT_SECONDS)
    print(f"gradwire: cannot apply the plan: {reason}", file=sys.stderr, flush=True)
    os._exit(2)


def _import(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        _refuse(
            f"{purpose} needs {name} in the job's environment ({error}); install Gradwire for "
            f"{sys.executable}"
        )


def _chosen_backend(wanted: str, arguments: dict[str, Any]) -> str | None:
    """Returns the backend to use in place of the job's, or None to keep that."""
    has_gpu = torch.accelerator.is_available()
    own = str(arguments.get("backend") or ("the default" if has_gpu else "gloo")).lower()
    own = own.removeprefix("cpu:")
    is_on_cpu = own in ("gloo", "gradwire")
    if wanted == "auto":
        wanted = "gradwire" if is_on_cpu else own
    if wanted == own or (wanted == "nccl" and ("nccl" in own or own == "the default")):
        return None
    if not is_on_cpu or wanted == "nccl":
        _refuse(f"the job uses the backend {own}, which {wanted} cannot replace")
    if arguments.get("pg_options") is not None:
        _refuse(f"the job gives pg_options to {own}, which {wanted} would ignore")
    if wanted == "gradwire":
        _import("gradwire.backend", "the backend gradwire")
    _tell("changed", f'the backend is "{wanted}" in place of "{own}"')
    return wanted


def _replace_backend(wanted: str) -> None:
    original = dist.init_process_group

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        if backend := _chosen_backend(wanted, arguments):
            arguments["backend"] = backend
        return original(**arguments)

    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        if getattr(module, "init_process_group", None) is original:
            setattr(module, "init_process_group", init_process_group)  # noqa: B010


def _bfloat16_hook(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Runs torch's hook under another name, since DDP refuses that one's unless it has NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def _state_and_hook(wire: str, group: Any) -> tuple[Any, Any]:
    if wire in _BITS:
        hooks = _import("gradwire.hooks", f"the wire type {wire}")
        return hooks.QuantizedState(group, _BITS[wire]), hooks.quantized_hook
    return group, default_hooks.fp16_compress_hook if wire == "float16" else _bfloat16_hook


def _refuse_second_hook(*_: object, **__: object) -> NoReturn:
    _refuse(
        "the job registers a communication hook of its own, and DDP takes only one; remove that "
        "hook, or the plan's wire_dtype"
    )


def _change_ddp(bucket_bytes: int | None, wire: str | None) -> None:
    """Gives each DistributedDataParallel the bucket size and the hook, and insists on one."""
    ddp: Any = DistributedDataParallel
    original, register = ddp.__init__, ddp.register_comm_hook

    @functools.wraps(original)
    def init(*args: Any, **kwargs: Any) -> None:
        arguments = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
        if bucket_bytes is not None:
            arguments.pop("bucket_cap_mb_list", None)
            arguments["bucket_cap_mb"] = bucket_bytes / 2**20
            _tell("changed", f"DDP's bucket_cap_mb is {arguments['bucket_cap_mb']:g}")
        original(**arguments)
        without_ddp.remove()
        if wire:
            register(args[0], *_state_and_hook(wire, args[0].process_group))
            _tell("changed", f"DDP has a hook that sends gradients as {wire}, which is lossy")

    def refuse_first_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        # torch's `get_state_dict` makes a new optimizer's state by a step with no learning rate.
        trains = any(group.get("lr") != 0 for group in optimizer.param_groups)
        if trains and dist.is_initialized() and dist.get_world_size() > 1:
            _refuse(
                "the job trains without DistributedDataParallel, which bucket_bytes and wire_dtype "
                "are for; use a plan without them"
            )

    without_ddp = register_optimizer_step_pre_hook(refuse_first_step)
    ddp.__init__ = init
    if wire:
        ddp.register_comm_hook = ddp._register_builtin_comm_hook = _refuse_second_hook


def apply(text: str) -> None:
    """Takes the plan as JSON. It is called once, right after torch has been imported."""
    plan = json.loads(text)
    _replace_backend(plan["backend"])
    if plan["bucket_bytes"] is not None or plan["wire_dtype"]:
        _change_ddp(plan["bucket_bytes"], plan["wire_dtype"])
