"""The flags of tf_cnn_benchmarks' all_reduce_benchmark.py, translated into today's.

Those that are features in their own right, such as --gradient-repacking, are declared in
flags.py and only kept out of --help.
"""

from collections.abc import Callable

from gradwire.errors import UsageError

_RENAMED = {
    "num-gpus": "ranks",
    "num-batches": "iters",
    "all-reduce-spec": "algorithm",
}
_ONLY_VALUE = {"variable-update": "replicated", "variable-consistency": "strong"}
_SWITCHES = {
    "hierarchical-copy": ("algorithm", "hierarchical"),
    "use-fp16": ("wire-dtype", "float16"),
    "compact-gradient-transfer": ("wire-dtype", "float16"),
}
_NO_EFFECT = {
    "task-index", "port0", "localdir-prefix", "partitioned-graph-file-prefix", "batch-size",
    "batch-group-size", "data-dir", "data-format", "optimizer", "init-learning-rate", "momentum",
    "weight-decay", "num-epochs", "train-dir", "summary-verbosity", "local-parameter-device",
    "num-inter-threads", "network-topology", "gpu-thread-mode",
}  # fmt: skip
_NO_EFFECT_SWITCHES = {
    "xla", "mkl", "distortions", "forward-only", "use-datasets", "allow-growth", "fp16-vars",
    "staged-vars", "use-tf-layers", "print-training-accuracy", "force-gpu-compatible",
}  # fmt: skip
_REFUSED = {
    "worker-hosts": "start the command under torchrun, mpirun or srun",
    "ps-hosts": "use --algorithm ps",
    "job-name": "the launcher gives each rank its role",
    "num-intra-threads": "use --threads",
}
_PACKING = ("--gradient-repacking", "--agg-small-grads-max-bytes")
_TRUTH = {"true": True, "1": True, "t": True, "false": False, "0": False, "f": False}


def _take_old(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """The old flags with their values, and the other arguments with flags and values apart."""
    old: dict[str, str] = {}
    rest: list[str] = []
    switches = {*_SWITCHES, *_NO_EFFECT_SWITCHES}
    valued = {*_RENAMED, *_ONLY_VALUE, *_NO_EFFECT, *_REFUSED, "data-name"}
    pending = iter(arguments)
    for argument in pending:
        flag, equals, value = argument.partition("=")
        name = flag[2:] if flag.startswith("--") else ""
        if name in switches:
            old[name] = value if equals else "true"
        elif name.startswith("no") and name[2:] in switches:
            old[name[2:]] = "false"
        elif name in valued:
            old[name] = value if equals else next(pending, "")
            if not old[name] or old[name].startswith("--"):
                raise UsageError(f"{flag} needs a value; write {flag}=VALUE")
        else:
            rest += [flag, value] if name and equals else [argument]
    return old, rest


def translate(arguments: list[str], notify: Callable[[str], None]) -> list[str]:
    """`arguments` follow the command's name, and have `-` in their flags."""
    old, new = _take_old(arguments)

    def place_of(flag: str) -> int | None:
        return new.index(flag) + 1 if flag in new[:-1] else None

    def put(origin: str, flag: str, value: str) -> None:
        place = place_of(f"--{flag}")
        if place is None:
            new.extend([f"--{flag}", value])
        elif new[place] != value:
            raise UsageError(
                f"--{origin} means --{flag} {value}, but that is already {new[place]}; give one"
            )

    if (device := place_of("--device")) and new[device].lower() in ("gpu", "cpu"):
        new[device] = new[device].lower().replace("gpu", "cuda")
    elif not device and "num-gpus" in old:
        put("num-gpus", "device", "cuda")
    for name, value in old.items():
        if name in _REFUSED:
            raise UsageError(f"--{name} served the old runtime; {_REFUSED[name]}")
        if name in _NO_EFFECT or name in _NO_EFFECT_SWITCHES:
            notify(f"--{name} has no effect on an all-reduce benchmark")
        elif name in _ONLY_VALUE and value != _ONLY_VALUE[name]:
            raise UsageError(f"--{name}={value} is no all-reduce; use {_ONLY_VALUE[name]}")
        elif name in _RENAMED:
            put(name, _RENAMED[name], value)
        elif name in _SWITCHES:
            if value.lower() not in _TRUTH:
                raise UsageError(f"--{name}={value} is neither true nor false; write one of those")
            if _TRUTH[value.lower()]:
                put(name, *_SWITCHES[name])
    model = place_of("--model")
    if "data-name" in old:
        if not model:
            raise UsageError("--data-name picks a model's variant; give --model too")
        new[model] = f"tfcnn:{old['data-name']}/{new[model].removeprefix('tfcnn:')}"
    # The old spec's limits were meant for single tensors, not for buckets.
    packed = any(new[place] != "0" for place in map(place_of, _PACKING) if place)
    if model and "all-reduce-spec" in old and not packed and not place_of("--bucket-bytes"):
        put("all-reduce-spec", "bucket-bytes", "0")
    return new
