"""Lists the benchmarks, in the order of --help. A new one is a folder and a line here."""

from importlib import import_module

from gradwire.harness.spec import BenchmarkSpec

# Each has a `SPEC`.
_MODULES = [
    "gradwire.benchmarks.survey.command",
    "gradwire.benchmarks.transfer.command",
    "gradwire.benchmarks.matmul.command",
    "gradwire.benchmarks.allreduce.command",
    "gradwire.benchmarks.train.command",
    "gradwire.benchmarks.doctor.command",
    "gradwire.benchmarks.tune.command",
]

BENCHMARKS: list[BenchmarkSpec] = [import_module(name).SPEC for name in _MODULES]
