"""Every flag, defined once."""

import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gradwire.comm.backends.registry import BACKENDS

MOST_RANKS = 10**6
MOST_LAUNCHES = 10**6


class DeviceKind(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class LauncherKind(StrEnum):
    local = "local"
    ray = "ray"


Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Use a model's gradients: mlp, mlp-small, resnet18, resnet50, resnet101, resnet152, "
        "vgg16, transformer, tfcnn:NAME, hf:NAME_OR_FOLDER, a .safetensors file or its index, "
        "a JSON list of shapes, package.module:callable or file.py:callable.",
    ),
]
Sizes = Annotated[
    str | None,
    Option(metavar="LIST", help="Use plain tensors: 1KiB,16MiB, or 1KiB..256MiB for a sweep."),
]
Dtype = Annotated[
    str | None,
    Option(metavar="TYPE", help="The element type, such as float32, bfloat16 or int32."),
]
BucketBytes = Annotated[
    str | None,
    Option(metavar="SIZE", help="A bucket's size; 0 is one call per tensor.  [default: as DDP]"),
]
BucketSizes = Annotated[
    str | None,
    Option(
        "--bucket-bytes",
        metavar="LIST",
        help="Bucket sizes to compare, as in default,4MiB; 0 is one call per tensor.",
    ),
]
Backends = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help=f"Any of {', '.join(BACKENDS)}; in transfer and matmul also "
        "tf-grpc and local.  [default: all that can run]",
    ),
]
Mpiexecs = Annotated[
    str | None,
    Option(metavar="LIST", help="The mpiexec of each MPI to run.  [default: the first found]"),
]
Algorithms = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="Any of native, ring, halving, ps, simple, native/ring, native/halving, native/ps, "
        "ps/ps, hierarchical, or a spec by length such as ps#1:2k:ring.",
    ),
]
WireDtypes = Annotated[
    str | None,
    Option(metavar="LIST", help="Send as float16 or bfloat16; add none to compare."),
]
Ranks = Annotated[
    int | None,
    Option(
        min=1,
        max=MOST_RANKS,
        metavar="N",
        help="How many ranks.  [default: 2, or all of the launcher's]",
    ),
]
Launcher = Annotated[
    LauncherKind | None,
    Option(help="What starts the ranks. torchrun, mpirun, srun and others are detected."),
]
RayAddress = Annotated[str | None, Option(metavar="HOST:PORT", help="Run on this Ray cluster.")]
EmulateHosts = Annotated[
    str | None,
    Option(metavar="N", help="Spread the ranks over N emulated hosts, or as in 3,1."),
]
Link = Annotated[
    str | None,
    Option(
        metavar="RATE",
        help="A host's rate in one direction, such as 10gbit. It shapes emulated links, "
        "where a list gives each host its own; a real link is judged by it.",
    ),
]
Threads = Annotated[
    int | None,
    Option(min=1, max=4096, metavar="N", help="Threads per rank.  [default: its share of cores]"),
]
Device = Annotated[DeviceKind, Option(help="Where the tensors live. Each rank needs its own GPU.")]
Budget = Annotated[
    str | None,
    Option(metavar="TIME", help="Time for the whole run, as in 30s or 5m."),
]
Iters = Annotated[
    int | None,
    Option(
        min=1,
        max=10**8,
        metavar="N",
        help="Take exactly N samples per case and launch, on no budget.",
    ),
]
Launches = Annotated[
    int, Option(min=1, max=MOST_LAUNCHES, metavar="N", help="Fresh starts of the ranks.")
]
Timeout = Annotated[str, Option(metavar="TIME", help="The longest single wait.")]
Out = Annotated[
    Path | None,
    Option(metavar="FILE.json", readable=False, help="Write the result, with every sample."),
]
TraceFile = Annotated[
    Path | None,
    Option(metavar="FILE.json", readable=False, help="Write one step as a Chrome trace."),
]
GraphFile = Annotated[
    Path | None,
    Option(metavar="FILE.json", readable=False, help="Write the buckets and their algorithms."),
]
Logdir = Annotated[
    Path | None,
    Option(metavar="FOLDER", readable=False, help="Write every sample as a TensorBoard event."),
]
Profile = Annotated[
    bool,
    Option("--profile", help="Write a flame graph of each rank, under --logdir or this folder."),
]
TrainedModel = Annotated[
    str,
    Option(
        metavar="NAME",
        help="mlp, mlp-small, resnet18, resnet50, resnet101, resnet152, vgg16, transformer or "
        "hf:NAME_OR_FOLDER, on synthetic data; or file.py:callable that returns a Replica.",
    ),
]
BatchSize = Annotated[
    int | None,
    Option(min=1, max=10**7, metavar="N", help="Synthetic samples per rank.  [default: 1]"),
]
Strategies = Annotated[
    str | None,
    Option(
        metavar="LIST",
        help="Any of ps, allreduce, simple and ddp; in train also zero, none and single, with ps "
        "as the default; in predict also zero and fsdp.",
    ),
]
Workers = Annotated[
    str | None, Option(metavar="LIST", help="Workers; a list gives a scaling table.")
]
DevicesPerWorker = Annotated[
    int, Option(min=1, max=MOST_RANKS, metavar="N", help="Ranks in each worker.")
]
PlanFile = Annotated[
    Path | None, Option("--plan", metavar="FILE.json", readable=False, help="Run a saved Plan.")
]
BatchSizes = Annotated[str, Option(metavar="LIST", help="Rows of the input.")]
Features = Annotated[str, Option(metavar="LIST", help="Rows of the weights.")]
Hidden = Annotated[str, Option(metavar="LIST", help="Columns of the weights.")]
PlanOut = Annotated[
    Path | None,
    Option(metavar="FILE.json", readable=False, help="Write the best plan, for plan= and --plan."),
]
Parameters = Annotated[
    str | None, Option(metavar="N", help="In place of --model: this many, as in 7e9 or 125M.")
]
HostCounts = Annotated[str, Option(metavar="LIST", help="As in 1,2,8,64, or 1..4096.")]
RanksPerHost = Annotated[
    int | None,
    Option(min=1, max=4096, metavar="N", help="Devices on a host.  [default: as --from, or 1]"),
]
Latency = Annotated[
    str | None,
    Option(metavar="TIME", help="A link's, one way.  [default: as measured, or 50us]"),
]
ComputeMs = Annotated[
    float | None,
    Option(metavar="MS", help="Forward plus backward for one micro-batch, in milliseconds."),
]
Accumulate = Annotated[int, Option(min=1, max=10**6, metavar="N", help="Micro-batches a step.")]
From = Annotated[
    list[str] | None,
    Option("--from", metavar="FILES", help="Measured or imported results, as in a.json,b.json."),
]
PredictedDevice = Annotated[
    DeviceKind | None,
    Option("--device", help="With cuda, all go through NCCL.  [default: as --from, or cpu]"),
]
WireDtype = Annotated[
    str | None, Option(metavar="TYPE", help="Send our strategies' gradients in 16 bits.")
]
Log = Annotated[
    str, Argument(metavar="[LOG]", show_default=False, help="A file, or - for standard input.")
]
LoggedRanks = Annotated[
    int | None, Option("--ranks", min=1, max=10**7, metavar="N", help="If the log does not say.")
]
LoggedHosts = Annotated[
    int | None, Option("--hosts", min=1, max=10**7, metavar="N", help="If the log does not say.")
]
ResultFile = Annotated[Path, Argument(readable=False, help="A file written with --out.")]
ResultFiles = Annotated[list[Path], Argument(readable=False, help="Files written with --out.")]
ReportOut = Annotated[
    Path | None,
    Option(
        "--out",
        metavar="FILE",
        readable=False,
        help="A .html, .md or .csv file.  [default: the first result's name, with .html]",
    ),
]
FailSlower = Annotated[
    str | None,
    Option(metavar="N%", help="Exit with 1 if a row is clearly slower by more, failed or is gone."),
]
Verbose = Annotated[bool, Option("--verbose", help="Show what the ranks print.")]

# For flags of the old scripts, which stay out of --help.
OldCount = Annotated[int | None, Option(min=1, max=10**5, hidden=True)]
OldNumber = Annotated[int, Option(min=0, max=10**5, hidden=True)]
OldText = Annotated[str, Option(hidden=True)]
OldSize = Annotated[str | None, Option(hidden=True)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankFlags:
    """Those of every command that starts ranks."""

    ranks: Ranks = None
    threads: Threads = None
    device: Device = DeviceKind.cpu
    launcher: Launcher = None
    ray_address: RayAddress = None
    emulate_hosts: EmulateHosts = None
    link: Link = None
    timeout: Timeout = "120s"
    out: Out = None
    verbose: Verbose = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchFlags:
    """Those of every benchmark."""

    backend: Backends = None
    mpiexec: Mpiexecs = None
    budget: Budget = None
    iters: Iters = None
    launches: Launches = 1
    logdir: Logdir = None
    profile: Profile = False
