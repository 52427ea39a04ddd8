"""Measures every figure of docs/performance.md again, and prints its tables.

    make bench [PARTS="sums hosts ..."]

The results stay in a new folder under build/. Nothing else should run meanwhile.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import backend
import probes
from runs import measured, must, rows, table

from gradwire.benchmarks.matmul.overhead import by_shape, estimated_break_even, overheads
from gradwire.launch.local.pool import LocalPool
from gradwire.launch.pool import LaunchConfig
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.results.statistics import clearly_faster
from gradwire.units import format_rate, format_seconds, format_size, times

HERE = Path(__file__).parent
INTO = HERE.parent / "build" / time.strftime("bench-%Y%m%d-%H%M%S")
BOTH_MPIS = f"--mpiexec mpiexec,{HERE.parent / 'build/openmpi/bin/mpiexec'}"
THREE = "--backend gradwire,gloo,mpi"
LINK = "--emulate-hosts 2 --link 1gbit"
OWN = "gradwire (own buffers)"

Rows = dict[str, Measurement]


def run(name: str, line: str) -> dict[int, Rows]:
    """By size, and then by a name with no version in it."""
    start, found = time.monotonic(), {}
    for row in rows(measured(INTO / f"{name}.json", line)):
        library = row.settings.get("library", "").rstrip("0123456789. ")
        wire = f", {row.settings['wire_dtype']}" if "wire_dtype" in row.settings else ""
        short = OWN if row.settings.get("buffers") == "shared" else library or row.backend
        found.setdefault(row.bytes, {})[row.settings.get("strategy", short) + wire] = row
    print(f"`gradwire {line}` took {time.monotonic() - start:.0f} s.\n")
    return found


def one(name: str, line: str) -> Rows:
    (found,) = run(name, line).values()
    return found


def seconds(found: Rows, name: str) -> str:
    return format_seconds(found[name].seconds.median) if name in found else ""


def ratio(found: Rows, slow: str, fast: str) -> str:
    if slow not in found or fast not in found:
        return ""
    a, b = found[slow].seconds, found[fast].seconds
    clear = clearly_faster(a, b) or clearly_faster(b, a)
    return times(a.median / b.median) + " ~" * (not clear)


def columns(runs: dict[str, Rows], names: list[str], pairs: list[tuple[str, str]]) -> None:
    lines = [[name, *(seconds(each, name) for each in runs.values())] for name in names]
    lines += [[f"{a} / {b}", *(ratio(each, a, b) for each in runs.values())] for a, b in pairs]
    table(["", *runs], lines)


def script(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, timeout=7200)


def sums() -> None:
    (INTO / "gpt2").mkdir()
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (INTO / "gpt2/config.json").write_text(json.dumps(config))  # its defaults are GPT-2's
    runs = {
        "ResNet-50, 2 ranks": one("resnet50", "allreduce --model resnet50"),
        "GPT-2, 2 ranks": one("gpt2", f"allreduce --model hf:{INTO}/gpt2 {THREE}"),
        "ResNet-50, 4 ranks": one(
            "four", f"allreduce --model resnet50 --ranks 4 {THREE} {BOTH_MPIS}"
        ),
    }
    names = ["gradwire", OWN, "MPICH", "Open MPI", "gloo", "limit"]
    columns(runs, names, [("gloo", "gradwire"), ("MPICH", "gradwire"), (OWN, "limit")])
    sweep = run("sweep", f"allreduce --sizes 1KiB..256MiB {THREE} {BOTH_MPIS}")
    mpis = names[2:4]
    lines = [
        [format_size(size), *map(partial(seconds, found), names)]
        + [ratio(found, mpi, "gradwire") for mpi in mpis]
        for size, found in sweep.items()
    ]
    table(["Size", *names, *(f"{mpi} / gradwire" for mpi in mpis)], lines)
    with LocalPool(LaunchConfig(ranks=2, timeout=60)) as pool:
        for size in (2**22, 2**30):
            added = max(pool.call(probes.added_memory, size)) / 2**20
            print(f"Summing {format_size(size)} adds {added:.2f} MiB to a rank.")
    start = time.monotonic()
    must("--help")
    print(f"`gradwire --help` takes {time.monotonic() - start:.2f} s.\n")


def hosts() -> None:
    line = f"allreduce --model resnet18 {THREE} {LINK}"
    pairs = one("pairs", f"{line} --ranks 4 --wire-dtype none,float16")
    narrow = {name.removesuffix(", float16"): row for name, row in pairs.items() if "16" in name}
    runs = {
        "2 ranks per host": pairs,
        "The same, in float16": narrow,
        "1 rank per host": one("lone", line),
    }
    for each in runs.values():
        each["gloo in float32"] = (pairs if each is narrow else each)["gloo"]
    ratios = [("gradwire", "limit"), ("gloo in float32", "gradwire")]
    columns(runs, ["gradwire", "gloo", "MPICH", "limit"], ratios)
    errors = [f"{each['gradwire'].relative_error:.1e}" for each in (pairs, narrow)]
    print(f"gradwire's error against float64 is {errors[0]}, and in float16 {errors[1]}.\n")


def fetching() -> None:
    found = one("transfer", "transfer")
    run("matmul", "matmul")
    (batches,) = by_shape(rows(INTO / "matmul.json")).values()
    costs = overheads(batches)
    lines = []
    for name, row in sorted(found.items(), key=lambda each: each[1].seconds.median):
        series = costs.get(name_of(row))
        cells = [format_seconds(series[0].seconds), estimated_break_even(series)] if series else []
        lines.append([name_of(row), seconds(found, name), ratio(found, name, "gradwire")])
        lines[-1] += [cell or "" for cell in cells or ["", ""]]
    titles = [
        "Backend",
        "128 MB",
        "/ gradwire",
        "Overhead of 4 MiB of weights",
        "Under 10% from batch",
    ]
    table(titles, lines)
    small, large = run(
        "large", "transfer --sizes 128MB,1280MB --backend gradwire --iters 5"
    ).values()
    growth = large["gradwire"].seconds.median / small["gradwire"].seconds.median
    print(f"At 1,280 MB gradwire takes {times(growth)} as long as at 128 MB.")
    tcp = one("tcp", f"transfer --backend tcp {LINK} --iters 4")["tcp"]
    print(
        f"On an emulated 1 Gbit/s link tcp delivers {format_rate(tcp.bytes / tcp.seconds.median)}."
    )
    if not shutil.which("iperf3"):
        print("Install iperf3 to compare that with it.")
        return
    with LocalPool(LaunchConfig(ranks=2, timeout=60, emulated=(1, 1), links=(125e6,) * 2)) as pool:
        print(f"iperf3 delivers {format_rate(max(pool.call(probes.iperf3)))}.\n")


def in_private_network(*words: object) -> None:
    """For programs that listen on every interface."""
    private = ["unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    subprocess.run([*private, sys.executable, *map(str, words)], check=True, timeout=7200)


def backend_across_hosts() -> None:
    print("One rank on each of two emulated hosts, on an unshaped link. Under 1x, Gloo is faster.")
    with LocalPool(LaunchConfig(ranks=2, timeout=600, emulated=(1, 1))) as pool:
        print(*pool.call(backend.across_hosts)[0], sep="\n")


def training() -> None:
    cases = {
        "`mlp-small`, batch 64": "mlp-small --batch-size 64 --strategy ps,ddp,zero",
        "`mlp`, batch 64": "mlp --batch-size 64 --strategy ps,ddp,zero,single",
        "`transformer`, batch 1": "transformer --strategy ps,ddp,zero",
        "`resnet101`, batch 1": "resnet101 --strategy ps,ddp,zero --iters 6",
        "`mlp`, 2 hosts of 2 ranks, 1 Gbit/s": (
            f"mlp --batch-size 64 --strategy ps,ddp,zero,simple --ranks 4 {LINK} --iters 8"
        ),
    }
    lines, names = [], ["ps", "ddp", "zero", "simple", "single", "none"]
    for number, (title, flags) in enumerate(cases.items()):
        found = one(f"train-{number}", f"train --model {flags}")
        best = min(("ddp", "zero"), key=lambda name: found[name].seconds.median)
        state = max(found["ps"].optimizer_bytes) / max(found["ddp"].optimizer_bytes)
        lines.append([title, *map(partial(seconds, found), names), ratio(found, best, "ps")])
        lines[-1].append(f"{state:.0%}")
    table(["A step", *names, "Best of ddp and zero / ps", "ps's state / ddp's"], lines)


def accuracy() -> None:
    for strategy in ("ps", "allreduce", "simple"):
        flags = ["--strategy", strategy, "--checkpoint", INTO / f"{strategy}.ckpt"]
        command = [sys.executable, HERE.parent / "examples/fashion_mnist.py", *flags]
        out = subprocess.run(command, capture_output=True, text=True, check=True, timeout=1800)
        print(f"{strategy}: {out.stdout.splitlines()[-1]}")


TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
PARTS = {
    "sums": sums,
    "hosts": hosts,
    "fetching": fetching,
    "peers": partial(in_private_network, HERE / "peers.py"),
    "backend": partial(in_private_network, *TORCHRUN, HERE / "backend.py"),
    "backend-hosts": backend_across_hosts,
    "training": training,
    "accuracy": accuracy,
    "survey": lambda: run("survey", "survey"),
    **{
        name: partial(script, HERE / f"{name}.py", INTO / name)
        for name in ("prediction", "tuning", "gate")
    },
}


def main(chosen: list[str]) -> None:
    if unknown := [name for name in chosen if name not in PARTS]:
        sys.exit(f"there is no part {unknown[0]}; use {', '.join(PARTS)}")
    INTO.mkdir(parents=True)
    os.environ["PYTHONPATH"] = str(HERE)  # for the probes' ranks
    sys.stdout.reconfigure(line_buffering=True)
    print("A ratio marked ~ is within the noise.")
    for name in chosen or PARTS:
        print(f"\n## {name}\n")
        PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
