"""Writes the lines of Python that give a script what a plan says."""

from collections.abc import Sequence
from dataclasses import asdict

from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import STRATEGIES


def plan_arguments(plan: Plan) -> str:
    """Returns the arguments that make the plan, without those that have their default."""
    fields = {name: each for name, each in asdict(plan).items() if each != getattr(Plan, name)}
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in fields.items())


def optimizer_line(plan: Plan) -> str:
    """Returns the line that trains with the plan in place of DDP."""
    text = plan_arguments(plan)
    if plan != Plan(strategy=plan.strategy):
        text = f"plan=gradwire.Plan({text})"
    arguments = ", ".join(filter(None, ["optimizer, module", text]))
    is_lossy = STRATEGIES[plan.strategy].lossy or bool(plan.wire_dtype)
    comment = "in place of DDP" + "; lossy" * is_lossy
    return f"optimizer = gradwire.DistributedOptimizer({arguments})  # {comment}"


def _hook_lines(wire: str, backend: str) -> list[str]:
    if wire in QUANTIZED_BITS:
        module, names = "gradwire.hooks", "QuantizedState, quantized_hook"
        arguments = f"QuantizedState(bits={QUANTIZED_BITS[wire]}), quantized_hook"
    else:
        module = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
        names = "fp16_compress_hook" if wire == "float16" else "bf16_compress_hook"
        arguments = f"None, {names}"
        if wire == "bfloat16" and backend != "nccl":  # DDP refuses that hook by its name
            arguments = f"None, lambda state, bucket: {names}(state, bucket)"
    return [f"from {module} import {names}", f"ddp.register_comm_hook({arguments})  # lossy"]


def ddp_lines(plan: Plan, options: Sequence[str] = ()) -> list[str]:
    """Returns the lines that give DDP the plan's settings, and the `options` that are True."""
    backend = "gradwire" if plan.backend == "auto" else plan.backend
    lines = ["import gradwire.backend"] * (backend == "gradwire")
    lines.append(f'dist.init_process_group("{backend}")')
    arguments = [f"{option}=True" for option in options]
    if plan.bucket_bytes is not None:
        arguments.insert(0, f"bucket_cap_mb={plan.bucket_bytes / 2**20:g}")
    if arguments:
        lines.append(f"DistributedDataParallel(module, {', '.join(arguments)})")
    return lines + (_hook_lines(plan.wire_dtype, backend) if plan.wire_dtype else [])
