"""The flags of the scripts that the commands replace, translated into today's.

Those that are features in their own right, such as --gradient-repacking, are declared in
flags.py and only kept out of --help.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.errors import UsageError

_TRUTH = {"true": True, "1": True, "t": True, "false": False, "0": False, "f": False}
_ROLES = "the launcher gives each rank its role"
_HOSTS = "start the command under torchrun, mpirun or srun"
_OLD_RUNTIME = {"task-index", "port0", "port1", "localdir-prefix", "partitioned-graph-file-prefix"}


@dataclass
class _Line:
    """The old flags with their values, and the other arguments with flags and values apart."""

    old: dict[str, str]
    new: list[str]
    notify: Callable[[str], None]

    def place_of(self, flag: str) -> int | None:
        return self.new.index(f"--{flag}") + 1 if f"--{flag}" in self.new[:-1] else None

    def put(self, origin: str, flag: str, value: str) -> None:
        place = self.place_of(flag)
        if place is None:
            self.new.extend([f"--{flag}", value])
        elif self.new[place] != value:
            raise UsageError(
                f"--{origin} means --{flag} {value}, but that is already {self.new[place]}; "
                "give one"
            )


@dataclass(frozen=True)
class _Script:
    # What else the command does with the line, and the flags that only that reads.
    finish: Callable[[_Line], None]
    own: Collection[str]
    renamed: dict[str, str] = field(default_factory=dict)
    # What each stands for when it is on: a flag, and its value if it takes one.
    switches: dict[str, tuple[str, str | None]] = field(default_factory=dict)
    no_effect: Collection[str] = ()
    no_effect_switches: Collection[str] = ()
    refused: dict[str, str] = field(default_factory=dict)


def _finish_transfer(line: _Line) -> None:
    old = line.old
    if "data-mb" in old:
        if not old["data-mb"].replace(".", "", 1).isdecimal():
            raise UsageError(f"--data-mb={old['data-mb']} is not a number; write it like 128")
        line.put("data-mb", "sizes", f"{old['data-mb']}MB")
    if "logdir-prefix" in old:
        folder = Path(old["logdir-prefix"], old.get("name", "default").lstrip("/"))
        line.put("logdir-prefix", "logdir", str(folder))
    elif "name" in old:
        line.notify("--name has no effect without --logdir-prefix")


def _finish_matmul(line: _Line) -> None:
    if (job := line.old.get("job-name")) == "worker":
        line.notify(f"--job-name has no effect: {_ROLES}")
    elif job is not None:
        raise UsageError(f"--job-name={job} served the old runtime; {_ROLES}, so leave it out")


def _finish_allreduce(line: _Line) -> None:
    old, new = line.old, line.new
    if (device := line.place_of("device")) and new[device].lower() in ("gpu", "cpu"):
        new[device] = new[device].lower().replace("gpu", "cuda")
    elif not device and "num-gpus" in old:
        line.put("num-gpus", "device", "cuda")
    for name, only in (("variable-update", "replicated"), ("variable-consistency", "strong")):
        if old.get(name, only) != only:
            raise UsageError(f"--{name}={old[name]} is no all-reduce; use {only}")
    model = line.place_of("model")
    if "data-name" in old:
        if not model:
            raise UsageError("--data-name picks a model's variant; give --model too")
        new[model] = f"tfcnn:{old['data-name']}/{new[model].removeprefix('tfcnn:')}"
    # The old spec's limits were meant for single tensors, not for buckets.
    packing = map(line.place_of, ("gradient-repacking", "agg-small-grads-max-bytes"))
    packed = any(new[place] != "0" for place in packing if place)
    if model and "all-reduce-spec" in old and not packed and not line.place_of("bucket-bytes"):
        line.put("all-reduce-spec", "bucket-bytes", "0")


_SCRIPTS = {
    "transfer": _Script(
        _finish_transfer,
        own={"data-mb", "logdir-prefix", "name"},
        switches={"profile": ("profile", None), "verbose": ("verbose", None)},
        no_effect=_OLD_RUNTIME,
    ),
    "matmul": _Script(
        _finish_matmul,
        own={"job-name"},
        no_effect=_OLD_RUNTIME,
        refused={"worker-hosts": _HOSTS, "ps-hosts": _HOSTS},
    ),
    "train": _Script(
        lambda _: None,
        own=(),
        renamed={
            "num-iters": "iters", "grad-shard-bytes": "bucket-bytes",
            "redis-address": "ray-address",
        },
        switches={"gpu": ("device", "cuda")},
        no_effect={"object-store-memory"},
        no_effect_switches={"warmup"},
    ),
    "allreduce": _Script(
        _finish_allreduce,
        own={"data-name", "variable-update", "variable-consistency"},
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
            "worker-hosts": _HOSTS,
            "ps-hosts": "use --algorithm ps",
            "job-name": _ROLES,
            "num-intra-threads": "use --threads",
        },
    ),
}  # fmt: skip


def _take_old(script: _Script, arguments: list[str], notify: Callable[[str], None]) -> _Line:
    line = _Line({}, [], notify)
    switches = {*script.switches, *script.no_effect_switches}
    valued = {*script.renamed, *script.no_effect, *script.refused, *script.own}
    pending = iter(arguments)
    for argument in pending:
        flag, equals, value = argument.partition("=")
        name = flag[2:] if flag.startswith("--") else ""
        if name in switches:
            line.old[name] = value if equals else "true"
        elif name.startswith("no") and name[2:] in switches:
            line.old[name[2:]] = "false"
        elif name in valued:
            line.old[name] = value if equals else next(pending, "")
            if not line.old[name] or line.old[name].startswith("--"):
                raise UsageError(f"{flag} needs a value; write {flag}=VALUE")
        else:
            line.new += [flag, value] if name and equals else [argument]
    return line


def translate(command: str, arguments: list[str], notify: Callable[[str], None]) -> list[str]:
    """`arguments` follow the command's name, and have `-` in their flags."""
    script = _SCRIPTS.get(command)
    if script is None:
        return arguments
    line = _take_old(script, arguments, notify)
    for name, value in line.old.items():
        if name in script.refused:
            raise UsageError(f"--{name} served the old runtime; {script.refused[name]}")
        if name in script.no_effect or name in script.no_effect_switches:
            notify(f"--{name} has no effect on this benchmark")
        elif name in script.renamed:
            line.put(name, script.renamed[name], value)
        elif name in script.switches:
            if value.lower() not in _TRUTH:
                raise UsageError(f"--{name}={value} is neither true nor false; write one of those")
            flag, meant = script.switches[name]
            if _TRUTH[value.lower()] and meant:
                line.put(name, flag, meant)
            elif _TRUTH[value.lower()]:
                line.new.append(f"--{flag}")
    script.finish(line)
    return line.new
