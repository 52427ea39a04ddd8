"""Writes the code that gives the user's own script what a row measured."""

from dataclasses import asdict
from typing import Any

from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.training.plan import Plan
from gradwire.training.strategies.registry import strategy_of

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
    }
    return {name: value for name, value in fields.items() if value not in (None, _DEFAULT[name])}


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
    return "; ".join(lines)


def change_to(row: Measurement) -> str:
    """Returns one line of Python that trains as the row did."""
    if strategy_of(row).kind == "torch":
        return _for_ddp(row)
    fields = plan_fields(row)
    text = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in fields.items())
    if fields.keys() - {"strategy"}:
        text = f"plan=gradwire.Plan({text})"
    arguments = ", ".join(filter(None, ["optimizer, module", text]))
    return f"optimizer = gradwire.DistributedOptimizer({arguments})  # in place of DDP"
