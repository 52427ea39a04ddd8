"""Writes the code with which the user's own script trains as a measured row did."""

from gradwire.comm.backends.registry import BACKENDS
from gradwire.errors import UsageError
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.training.plan import OUTER_FIELDS, Plan
from gradwire.training.plan_code import ddp_lines, optimizer_line
from gradwire.training.strategies.registry import strategy_of

_AUTOMATIC = ("gradwire", "nccl")


def plan_of(row: Measurement) -> Plan:
    """Returns the plan that trains as the row did. For DDP, it has the strategy `allreduce`."""
    settings, is_ours = settings_of(row), strategy_of(row).kind == "ours"
    # A job's own backend may be one such as "cpu:gloo,cuda:nccl", which "auto" leaves alone.
    backend = row.backend.removeprefix("cpu:")
    is_named = backend in BACKENDS and not (is_ours and backend in _AUTOMATIC)
    return Plan(
        strategy=settings.strategy if is_ours else Plan.strategy,
        backend=backend if is_named else "auto",
        algorithm=settings.algorithm or Plan.algorithm,
        bucket_bytes=settings.bucket_bytes,
        wire_dtype=settings.wire_dtype,
        **{name: getattr(settings, name) for name in OUTER_FIELDS if settings.sync_every},
    )


def lines_for(row: Measurement) -> list[str]:
    """Returns the lines of Python that train as the row did."""
    try:
        plan, strategy = plan_of(row), strategy_of(row)
    except UsageError:
        return ["# its settings are of a later release of Gradwire"]
    if strategy.kind != "torch":
        return [optimizer_line(plan)]
    return ddp_lines(plan, row.ddp_options) + [strategy.extra_code] * bool(strategy.extra_code)


def change_to(row: Measurement) -> str:
    """Returns one line of Python that trains as the row did."""
    return "; ".join(lines_for(row))
