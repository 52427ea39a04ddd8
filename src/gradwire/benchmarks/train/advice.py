"""Writes the code that gives the user's own script what a row measured."""

from dataclasses import asdict
from typing import Any

from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.training.plan import OUTER_FIELDS, Plan
from gradwire.training.strategies.registry import POWERSGD_RANK, is_lossy, strategy_of

_AUTOMATIC = ("gradwire", "nccl")
_DEFAULT = asdict(Plan())


def plan_fields(row: Measurement) -> dict[str, Any]:
    """Returns the row's settings as arguments of `Plan`, without those that have their default."""
    settings = settings_of(row)
    fields = {
        "strategy": settings.strategy,
        "backend": "auto" if row.backend in _AUTOMATIC else row.backend,
        "algorithm": settings.algorithm or None,
        "bucket_bytes": settings.bucket_bytes,
        "wire_dtype": settings.wire_dtype,
        **{name: getattr(settings, name) for name in OUTER_FIELDS if settings.sync_every},
    }
    return {name: value for name, value in fields.items() if value not in (None, _DEFAULT[name])}


def _hook_lines(row: Measurement) -> list[str]:
    """Returns the code that gives a DDP module called `ddp` the row's hook, if it had one."""
    wire, hooks = settings_of(row).wire_dtype, "torch.distributed.algorithms.ddp_comm_hooks"
    if strategy_of(row).traffic == "low rank":
        names, module = "PowerSGDState, powerSGD_hook", f"{hooks}.powerSGD_hook"
        arguments = f"PowerSGDState(None, {POWERSGD_RANK}, start_powerSGD_iter=2), powerSGD_hook"
    elif wire in QUANTIZED_BITS:
        names, module = "QuantizedState, quantized_hook", "gradwire.hooks"
        arguments = f"QuantizedState(bits={QUANTIZED_BITS[wire]}), quantized_hook"
    elif wire:
        names = "fp16_compress_hook" if wire == "float16" else "bf16_compress_hook"
        module, arguments = f"{hooks}.default_hooks", f"None, {names}"
        if wire == "bfloat16" and row.backend != "nccl":  # DDP refuses that hook by its name
            arguments = f"None, lambda state, bucket: {names}(state, bucket)"
    else:
        return []
    return [f"from {module} import {names}", f"ddp.register_comm_hook({arguments})"]


def _for_ddp(row: Measurement) -> str:
    """Returns the code for a row of one of PyTorch's own strategies."""
    lines = [f'dist.init_process_group("{row.backend}")']
    if row.backend == "gradwire":
        lines.insert(0, "import gradwire.backend")
    options: list[str] = []
    if (size := settings_of(row).bucket_bytes) is not None:
        options.append(f"bucket_cap_mb={size / 2**20:g}")
    options += [f"{option}=True" for option in row.ddp_options]
    if options:
        lines.append(f"DistributedDataParallel(module, {', '.join(options)})")
    if extra := strategy_of(row).extra_code:
        lines.append(extra)
    return "; ".join(lines + _hook_lines(row)) + "  # lossy" * is_lossy(row)


def change_to(row: Measurement) -> str:
    """Returns one line of Python that trains as the row did."""
    if strategy_of(row).kind == "torch":
        return _for_ddp(row)
    fields = plan_fields(row)
    text = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in fields.items())
    if fields.keys() - {"strategy"}:
        text = f"plan=gradwire.Plan({text})"
    arguments = ", ".join(filter(None, ["optimizer, module", text]))
    comment = "in place of DDP" + "; lossy" * is_lossy(row)
    return f"optimizer = gradwire.DistributedOptimizer({arguments})  # {comment}"
