"""Lists the strategies. A new one is a file in this folder and a line here."""

from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.training.strategies.spec import StrategySpec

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
        "ddp",
        "gradwire.training.strategies.ddp:DDPBaseline",
        kind="torch",
        options=("bucket_bytes",),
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
        None,
        kind="torch",
        options=("bucket_bytes",),
        tunable=False,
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


def strategy_of(row: Measurement) -> StrategySpec:
    """Returns the spec of the row's strategy, or a default one if a later release wrote the row."""
    name = settings_of(row).strategy
    return STRATEGIES.get(name) or StrategySpec(name, None)
