"""Translates the flags of the scripts that the commands replace into today's flags.

An old flag that is a feature in its own right, such as --gradient-repacking, is not translated. Its
command declares it, and keeps it out of --help.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.errors import UsageError

_BOOLEANS = {"true": True, "1": True, "t": True, "false": False, "0": False, "f": False}
_ROLES_HINT = "the launcher gives each rank its role"
_HOSTS_HINT = "start the command under torchrun, mpirun or srun"
_OLD_RUNTIME = {"task-index", "port0", "port1", "localdir-prefix", "partitioned-graph-file-prefix"}


@dataclass
class _CommandLine:
    """Holds a command line while it is being translated."""

    # The value of each old flag that was given.
    old: dict[str, str]
    # The other arguments, with each `--flag=value` split in two.
    new: list[str]
    notify: Callable[[str], None]

    def value_index(self, flag: str) -> int | None:
        """Returns the index in `new` of the flag's value, or None if the flag is not there."""
        return self.new.index(f"--{flag}") + 1 if f"--{flag}" in self.new[:-1] else None

    def add(self, origin: str, flag: str, value: str) -> None:
        """Adds the flag that the old flag `origin` stands for, unless its value conflicts."""
        index = self.value_index(flag)
        if index is None:
            self.new.extend([f"--{flag}", value])
        elif self.new[index] != value:
            raise UsageError(
                f"--{origin} means --{flag} {value}, but that is already {self.new[index]}; "
                "give one"
            )


@dataclass(frozen=True)
class _OldScript:
    """Describes what becomes of each flag of one old script."""

    # The last step of the translation, and the old flags that only this step reads.
    finish: Callable[[_CommandLine], None]
    finish_reads: Collection[str]
    renamed: dict[str, str] = field(default_factory=dict)
    # The flag that each stands for when it is on, and that flag's value if it takes one.
    switches: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    no_effect: Collection[str] = ()
    no_effect_switches: Collection[str] = ()
    # The fix for each flag that is refused.
    refused: dict[str, str] = field(default_factory=dict)


def _finish_transfer(line: _CommandLine) -> None:
    """Translates the size and the log folder of benchmark_grpc_recv.py."""
    old = line.old
    if "data-mb" in old:
        if not old["data-mb"].replace(".", "", 1).isdecimal():
            raise UsageError(f"--data-mb={old['data-mb']} is not a number; write it like 128")
        line.add("data-mb", "sizes", f"{old['data-mb']}MB")
    if "logdir-prefix" in old:
        folder = Path(old["logdir-prefix"], old.get("name", "default").lstrip("/"))
        line.add("logdir-prefix", "logdir", str(folder))
    elif "name" in old:
        line.notify("--name has no effect without --logdir-prefix")


def _finish_matmul(line: _CommandLine) -> None:
    """Accepts matmul_benchmark.py's role `worker` with a notice, and refuses any other."""
    if (job := line.old.get("job-name")) == "worker":
        line.notify(f"--job-name has no effect: {_ROLES_HINT}")
    elif job is not None:
        raise UsageError(f"--job-name={job} served the old runtime; {_ROLES_HINT}, so leave it out")


def _finish_allreduce(line: _CommandLine) -> None:
    """Translates the device, the model and the packing of all_reduce_benchmark.py."""
    old, new = line.old, line.new
    if (device := line.value_index("device")) and new[device].lower() in ("gpu", "cpu"):
        new[device] = new[device].lower().replace("gpu", "cuda")
    elif not device and "num-gpus" in old:
        line.add("num-gpus", "device", "cuda")
    for name, only in (("variable-update", "replicated"), ("variable-consistency", "strong")):
        if old.get(name, only) != only:
            raise UsageError(f"--{name}={old[name]} is no all-reduce; use {only}")
    model = line.value_index("model")
    if "data-name" in old:
        if not model:
            raise UsageError("--data-name picks a model's variant; give --model too")
        new[model] = f"tfcnn:{old['data-name']}/{new[model].removeprefix('tfcnn:')}"
    # The old spec's limits were meant for single tensors, not for buckets.
    packing = map(line.value_index, ("gradient-repacking", "agg-small-grads-max-bytes"))
    packed = any(new[index] != "0" for index in packing if index)
    if model and "all-reduce-spec" in old and not packed and not line.value_index("bucket-bytes"):
        line.add("all-reduce-spec", "bucket-bytes", "0")


_OLD_SCRIPTS = {
    "transfer": _OldScript(
        _finish_transfer,
        finish_reads={"data-mb", "logdir-prefix", "name"},
        switches={"profile": ("profile", None), "verbose": ("verbose", None)},
        no_effect=_OLD_RUNTIME,
    ),
    "matmul": _OldScript(
        _finish_matmul,
        finish_reads={"job-name"},
        no_effect=_OLD_RUNTIME,
        refused={"worker-hosts": _HOSTS_HINT, "ps-hosts": _HOSTS_HINT},
    ),
    "train": _OldScript(
        lambda _: None,
        finish_reads=(),
        renamed={
            "num-iters": "iters", "grad-shard-bytes": "bucket-bytes",
            "redis-address": "ray-address",
        },
        switches={"gpu": ("device", "cuda")},
        no_effect={"object-store-memory"},
        no_effect_switches={"warmup"},
    ),
    "allreduce": _OldScript(
        _finish_allreduce,
        finish_reads={"data-name", "variable-update", "variable-consistency"},
        renamed={"num-gpus": "ranks", "num-batches": "iters", "all-reduce-spec": "algorithm"},
        switches={
            "hierarchical-copy": ("algorithm", "hierarchical"),
            "use-fp16": ("wire-dtype", "float16"),
            "compact-gradient-transfer": ("wire-dtype", "float16"),
        },
        no_effect={
            *_OLD_RUNTIME, "batch-size", "batch-group-size", "data-dir", "data-format",
            "optimizer", "init-learning-rate", "momentum", "weight-decay", "num-epochs",
            "train-dir", "summary-verbosity", "local-parameter-device", "num-inter-threads",
            "network-topology", "gpu-thread-mode",
        },
        no_effect_switches={
            "xla", "mkl", "distortions", "forward-only", "use-datasets", "allow-growth",
            "fp16-vars", "staged-vars", "use-tf-layers", "print-training-accuracy",
            "force-gpu-compatible",
        },
        refused={
            "worker-hosts": _HOSTS_HINT,
            "ps-hosts": "use --algorithm ps",
            "job-name": _ROLES_HINT,
            "num-intra-threads": "use --threads",
        },
    ),
}  # fmt: skip


def _split_old_flags(
    script: _OldScript, arguments: list[str], notify: Callable[[str], None]
) -> _CommandLine:
    """Separates the script's old flags from the other arguments."""
    line = _CommandLine({}, [], notify)
    switches = {*script.switches, *script.no_effect_switches}
    valued = {*script.renamed, *script.no_effect, *script.refused, *script.finish_reads}
    pending = iter(arguments)
    for argument in pending:
        flag, equals, value = argument.partition("=")
        name = flag[2:].replace("_", "-") if flag.startswith("--") else ""
        if name in switches:
            line.old[name] = value if equals else "true"
        elif name.startswith("no") and name[2:] in switches:
            line.old[name[2:]] = "false"
        elif name in valued:
            line.old[name] = value if equals else next(pending, "")
            if not line.old[name] or line.old[name].startswith("--"):
                raise UsageError(f"{flag} needs a value; write {flag}=VALUE")
        elif name:
            line.new += [f"--{name}", value] if equals else [f"--{name}"]
        else:
            line.new.append(argument)
    return line


def translate(command: str, arguments: list[str], notify: Callable[[str], None]) -> list[str]:
    """Returns the arguments that follow a command's name, with old flags replaced by today's.

    `notify` is told of each flag that has no effect. Whatever follows a bare `--` is left alone.
    """
    script = _OLD_SCRIPTS.get(command)
    if script is None:
        return arguments
    end = arguments.index("--") if "--" in arguments else len(arguments)
    line = _split_old_flags(script, arguments[:end], notify)
    for name, value in line.old.items():
        if name in script.refused:
            raise UsageError(f"--{name} served the old runtime; {script.refused[name]}")
        if name in script.no_effect or name in script.no_effect_switches:
            notify(f"--{name} has no effect on this benchmark")
        elif name in script.renamed:
            line.add(name, script.renamed[name], value)
        elif name in script.switches:
            if value.lower() not in _BOOLEANS:
                raise UsageError(f"--{name}={value} is neither true nor false; write one of those")
            flag, meant = script.switches[name]
            if _BOOLEANS[value.lower()] and meant:
                line.add(name, flag, meant)
            elif _BOOLEANS[value.lower()]:
                line.new.append(f"--{flag}")
    script.finish(line)
    return line.new + arguments[end:]
