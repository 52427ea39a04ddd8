"""Declares the flags that several commands share. A command's own flags are in its file.

A flag's `parser` turns its text into a value, and raises a UsageError that names the fix. Two of
Typer's rules shape the declarations:

- A flag whose parser returns a list is annotated as a `Sequence`. To Typer, `list` means a flag
  that may be repeated.
- A default goes through the parser too, so it has to be text. Such a flag is declared as
  `name: Type = Option("text", ...)`, and any other with `Annotated`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gradwire.comm.algorithms.spec import FLAT, HIERARCHICAL, PAIRS
from gradwire.comm.backends.registry import BACKENDS
from gradwire.options import parsing
from gradwire.results.schema import LOCAL, TF_GRPC
from gradwire.training.plan import LONGEST_PERIOD
from gradwire.units import DTYPE_BYTES, parse_duration

MOST_RANKS = 10**6
MOST_LAUNCHES = 10**6

count_option = partial(Option, metavar="N", min=1)
list_option = partial(Option, metavar="LIST", parser=parsing.names)
file_option = partial(Option, metavar="FILE.json", readable=False)

# Lists of names, for the help. That of the models is written out, as theirs needs torch to load.
MODEL_NAMES = "mlp, mlp-small, resnet18, resnet50, resnet101, resnet152, vgg16, transformer"
DTYPE_NAMES = ", ".join(DTYPE_BYTES)
ALGORITHM_NAMES = (
    f"{', '.join([*FLAT, *PAIRS, HIERARCHICAL])}, or a spec that picks one by the tensor's length, "
    "such as ps#1:2k:ring"
)


def backends_option(default: str, names: Sequence[str] = (*BACKENDS,)) -> Any:
    """Returns a command's `--backend`. `default` says what runs when the flag is left out."""
    return list_option(help=f"Compare these backends: any of {', '.join(names)}. {default}")


class DeviceKind(StrEnum):
    """Lists the values of `--device`."""

    cpu = "cpu"
    cuda = "cuda"


class LauncherKind(StrEnum):
    """Lists the values of `--launcher`."""

    local = "local"
    ray = "ray"


Names = Sequence[str] | None
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help=f"Use this model's gradients: {MODEL_NAMES}, tfcnn:NAME, hf:NAME_OR_FOLDER, a "
        ".safetensors file or its index, a JSON list of shapes, package.module:callable or "
        "file.py:callable.",
    ),
]
TrainedModel = Annotated[
    str,
    Option(
        metavar="NAME",
        help=f"Train this model on synthetic data: {MODEL_NAMES} or hf:NAME_OR_FOLDER. To train "
        "your own on its own data, give a file.py:callable that returns a Replica.",
    ),
]
BatchSize = Annotated[
    int | None, count_option(max=10**7, help="Give each rank N synthetic samples; by default 1.")
]
BucketSizes = Annotated[
    Sequence[int | None] | None,
    list_option(
        parser=parsing.bucket_sizes,
        help="Compare these bucket sizes, as in default,4MiB. With 0, each tensor is sent alone.",
    ),
]
Algorithms = Annotated[
    Names,
    list_option(
        help=f"Compare these algorithms in the strategy {parsing.strategies_with('algorithm')}: "
        f"any of {ALGORITHM_NAMES}."
    ),
]
WireDtypes = Annotated[
    Sequence[str | None] | None,
    list_option(
        parser=parsing.wire_dtypes,
        help="Send gradients as float16, bfloat16, int8 or int4, which is lossy. Add none to "
        "compare with their own type.",
    ),
]
SyncEvery = Annotated[
    int | None,
    count_option(max=LONGEST_PERIOD, help="With diloco, synchronise every N steps; by default 30."),
]
Budget = Annotated[
    float | None,
    Option(
        metavar="TIME", parser=parse_duration, help="Fit the run in this time, as in 30s or 5m."
    ),
]
Launches = Annotated[int, count_option(max=MOST_LAUNCHES, help="Start the ranks afresh N times.")]
Out = Annotated[Path | None, file_option(help="Write the result to this file.")]
TraceFile = Annotated[Path | None, file_option(help="Write one step as a Chrome trace.")]
# A flag of one of the old scripts, which stays out of --help.
OldCount = Annotated[int | None, count_option(max=10**5, hidden=True)]


@dataclass(frozen=True, kw_only=True)
class RankFlags:
    """Holds the flags of every command that starts ranks."""

    ranks: Annotated[
        int | None,
        count_option(max=MOST_RANKS, help="Use N ranks; by default 2, or all of the launcher's."),
    ] = None
    threads: Annotated[
        int | None,
        count_option(max=4096, help="Give each rank N threads; by default its share of the cores."),
    ] = None
    device: Annotated[
        DeviceKind, Option(help="Put the tensors here. With cuda, each rank needs its own GPU.")
    ] = DeviceKind.cpu
    launcher: Annotated[
        LauncherKind | None,
        Option(help="Start the ranks with this. torchrun, mpirun, srun and others are detected."),
    ] = None
    ray_address: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Run on this Ray cluster.")
    ] = None
    emulate_hosts: Annotated[
        str | None,
        Option(metavar="N", help="Emulate N hosts. A list such as 3,1 gives each host's ranks."),
    ] = None
    link: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="Each host's link has this rate in one direction, such as 10gbit. A real link is "
            "judged against it. An emulated one is limited to it, and a list gives each host's.",
        ),
    ] = None
    timeout: Annotated[str, Option(metavar="TIME", help="Fail if one wait takes longer.")] = "120s"
    out: Out = None
    verbose: Annotated[bool, Option("--verbose", help="Show what the ranks print.")] = False


@dataclass(frozen=True, kw_only=True)
class BenchFlags:
    """Holds the flags of every benchmark. A subclass may declare one again, with its own help."""

    backend: Annotated[Names, backends_option("By default, all run that can.")] = None
    mpiexec: Annotated[
        Names, list_option(help="Start MPI with each of these; by default the first mpiexec found.")
    ] = None
    budget: Budget = None
    iters: Annotated[
        int | None,
        count_option(max=10**8, help="Take exactly N samples per case and launch, with no budget."),
    ] = None
    launches: Launches = 1
    logdir: Annotated[
        Path | None, file_option(metavar="FOLDER", help="Write each sample as a TensorBoard event.")
    ] = None
    profile: Annotated[
        bool, Option("--profile", help="Write a flame graph of each rank, under --logdir or here.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class FetchFlags(BenchFlags):
    """Holds the benchmark flags of `transfer` and `matmul`, which have two more backends."""

    backend: Annotated[
        Names, backends_option("By default, all run that can.", [*BACKENDS, TF_GRPC, LOCAL])
    ] = None
