"""Lists the strategies. A new one is a file in this folder and a line here."""

from collections.abc import Sequence

from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.training.strategies.spec import StrategySpec

# The rank of the factors that the baseline `powersgd` sends. torch suggests 1 to 4.
POWERSGD_RANK = 4

_SPECS = [
    StrategySpec(
        "ps",
        "gradwire.training.strategies.ps:ParameterServer",
        traffic="sharded",
        shards="optimizer",
    ),
    StrategySpec(
        "allreduce",
        "gradwire.training.strategies.allreduce:AllReduce",
        options=("algorithm", "bucket_bytes", "wire_dtype"),
    ),
    StrategySpec(
        "simple",
        "gradwire.training.strategies.simple:Simple",
        options=("all_reduce_alg", "bucket_bytes", "wire_dtype"),
        overlaps=False,
        traffic="central",
    ),
    StrategySpec(
        "diloco",
        "gradwire.training.strategies.diloco:DiLoCo",
        options=("bucket_bytes", "wire_dtype", "sync_every"),
        lossy=True,
    ),
    StrategySpec("ddp", "gradwire.training.strategies.ddp:DDPBaseline", kind="torch"),
    StrategySpec(
        "powersgd",
        "gradwire.training.strategies.powersgd:PowerSGDBaseline",
        kind="torch",
        options=(),
        tunable=False,
        lossy=True,
        overlaps=False,
        traffic="low rank",
        extra_code=f"ddp.register_comm_hook(PowerSGDState(None, {POWERSGD_RANK}, "
        "start_powerSGD_iter=2), powerSGD_hook)  # lossy",
    ),
    StrategySpec(
        "zero",
        "gradwire.training.strategies.zero:ZeroBaseline",
        kind="torch",
        options=("bucket_bytes",),
        tunable=False,
        traffic="allreduce+broadcast",
        shards="optimizer by tensor",
        extra_code="ZeroRedundancyOptimizer(module.parameters(), ...)",
    ),
    StrategySpec(
        "fsdp",
        "gradwire.training.strategies.fsdp:FSDPBaseline",
        kind="torch",
        options=(),
        tunable=False,
        extra_code="[fully_shard(each) for each in (*blocks, module)]  # in place of DDP",
        traffic="fsdp",
        shards="everything",
    ),
    StrategySpec(
        "hsdp",
        None,
        kind="torch",
        options=("bucket_bytes",),
        tunable=False,
        traffic="hsdp",
        shards="everything in a host",
    ),
    StrategySpec(
        "none", "gradwire.training.stepper:Stepper", kind="none", options=(), tunable=False
    ),
    StrategySpec(
        "single",
        "gradwire.training.stepper:Stepper",
        kind="none",
        options=(),
        tunable=False,
        one_process=True,
    ),
]

STRATEGIES = {spec.name: spec for spec in _SPECS}

# The names that a plan, `train`, `tune` and `predict` each accept.
OURS = [spec.name for spec in _SPECS if spec.kind == "ours"]
TRAINED = [spec.name for spec in _SPECS if spec.factory]
TUNED = [spec.name for spec in _SPECS if spec.tunable]
PREDICTED = [spec.name for spec in _SPECS if spec.synchronises]


def lossless(names: Sequence[str]) -> list[str]:
    """Returns those of the strategies that may run without being named."""
    return [name for name in names if not STRATEGIES[name].lossy]


def strategy_of(row: Measurement) -> StrategySpec:
    """Returns the spec of the row's strategy, or a default one if a later release wrote the row."""
    name = settings_of(row).strategy
    return STRATEGIES.get(name) or StrategySpec(name, None)


def is_lossy(row: Measurement) -> bool:
    """Returns whether the row trains another model than exact averaging would."""
    return strategy_of(row).lossy or bool(settings_of(row).wire_dtype)


def has_lossy_peers(strategies: Sequence[str], wires: Sequence[str | None]) -> bool:
    """Returns whether PyTorch's fp16 and PowerSGD hooks belong in a comparison of these.

    They do where DDP is compared with quantised gradients or with `diloco`.
    """
    is_quantized = any(wire in QUANTIZED_BITS for wire in wires)
    return "ddp" in strategies and (is_quantized or "diloco" in strategies)
