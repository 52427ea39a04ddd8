"""Measures one of the shorter sections of docs/performance.md, and prints its tables.

    python benchmarks/figures.py SECTION [FOLDER]

`make bench` runs each of `SECTIONS` as a part.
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
from quality_tasks import system_packages
from runs import load_rows, measure_to, parse_arguments, print_table, run_or_exit

from gradwire.benchmarks.matmul.overhead import by_shape, estimated_break_even, overheads
from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool
from gradwire.results.comparison import compare
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.results.sections import OTHER_OPS
from gradwire.units import format_rate, format_seconds, format_size, times

HERE = Path(__file__).parent
BOTH_MPIS = f"--mpiexec mpiexec,{HERE.parent / 'build/openmpi/bin/mpiexec'}"
BACKENDS = "--backend gradwire,gloo,mpi"
LINK = "--emulate-hosts 2 --link 1gbit"
OWN_BUFFERS = "gradwire (own buffers)"

# The measurements of one size, by the name that the tables give them.
Rows = dict[str, Measurement]


def short_name(row: Measurement) -> str:
    """Returns the name that the tables give a row, which has no version in it."""
    library = row.settings.get("library", "").rstrip("0123456789. ")
    wire = f", {row.settings['wire_dtype']}" if "wire_dtype" in row.settings else ""
    name = OWN_BUFFERS if row.settings.get("buffers") == "shared" else library or row.backend
    return row.settings.get("strategy", name) + wire


def measure_sizes(out: Path, line: str) -> dict[int, Rows]:
    """Runs a command, and returns its rows by size and then by `short_name`."""
    start, by_size = time.monotonic(), {}
    for row in load_rows(measure_to(out, line)):
        by_size.setdefault(row.bytes, {})[short_name(row)] = row
    print(f"`gradwire {line}` took {time.monotonic() - start:.0f} s.\n")
    return by_size


def measure_one_size(out: Path, line: str) -> Rows:
    """Runs a command that measures a single size, and returns its rows by name."""
    (rows,) = measure_sizes(out, line).values()
    return rows


def time_cell(rows: Rows, name: str) -> str:
    """Formats a row's median time, or returns an empty cell if there is no such row."""
    return format_seconds(rows[name].seconds.median) if name in rows else ""


def ratio_cell(rows: Rows, slow: str, fast: str) -> str:
    """Formats the ratio of two rows' times, marked with ~ if it is within the noise."""
    if slow not in rows or fast not in rows:
        return ""
    comparison = compare(rows[slow], rows[fast])
    return times(comparison.ratio) + ("" if comparison.verdict in ("faster", "slower") else " ~")


def print_columns(runs: dict[str, Rows], names: list[str], pairs: list[tuple[str, str]]) -> None:
    """Prints a table with a column per run, and a line per name and per ratio in `pairs`."""
    lines = [[name, *(time_cell(rows, name) for rows in runs.values())] for name in names]
    lines += [[f"{a} / {b}", *(ratio_cell(rows, a, b) for rows in runs.values())] for a, b in pairs]
    print_table(["", *runs], lines)


def print_beside_peers(runs: dict[str, Rows], names: list[str]) -> None:
    """Prints a table with a line per run, which ends with Gloo's and MPICH's time over ours."""
    pairs = [("gloo", "gradwire"), ("MPICH", "gradwire")]
    lines = [
        [title, *map(partial(time_cell, rows), names), *(ratio_cell(rows, *p) for p in pairs)]
        for title, rows in runs.items()
    ]
    print_table(["", *names, *(" / ".join(pair) for pair in pairs)], lines)


def all_reduce_on_one_host(folder: Path) -> None:
    """Prints all-reduce times for models and plain sizes, its memory, and the start-up time."""
    (folder / "gpt2").mkdir()
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (folder / "gpt2/config.json").write_text(json.dumps(config))  # The defaults are GPT-2's.
    runs = {
        "ResNet-50, 2 ranks": measure_one_size(
            folder / "resnet50.json", "allreduce --model resnet50"
        ),
        "GPT-2, 2 ranks": measure_one_size(
            folder / "gpt2.json", f"allreduce --model hf:{folder}/gpt2 {BACKENDS}"
        ),
        "ResNet-50, 4 ranks": measure_one_size(
            folder / "four.json", f"allreduce --model resnet50 --ranks 4 {BACKENDS} {BOTH_MPIS}"
        ),
    }
    names = ["gradwire", OWN_BUFFERS, "MPICH", "Open MPI", "gloo", "limit"]
    print_columns(
        runs, names, [("gloo", "gradwire"), ("MPICH", "gradwire"), (OWN_BUFFERS, "limit")]
    )
    sweep = measure_sizes(
        folder / "sweep.json", f"allreduce --sizes 1KiB..256MiB {BACKENDS} {BOTH_MPIS}"
    )
    mpis = names[2:4]
    lines = [
        [format_size(size), *map(partial(time_cell, rows), names)]
        + [ratio_cell(rows, mpi, "gradwire") for mpi in mpis]
        for size, rows in sweep.items()
    ]
    print_table(["Size", *names, *(f"{mpi} / gradwire" for mpi in mpis)], lines)
    with LocalPool(LaunchConfig(ranks=2, timeout=60)) as pool:
        for size in (2**22, 2**30):
            added = max(pool.call(probes.added_memory, size)) / 2**20
            print(f"Summing {format_size(size)} adds {added:.2f} MiB to a rank.")
    start = time.monotonic()
    run_or_exit("--help")
    print(f"`gradwire --help` takes {time.monotonic() - start:.2f} s.\n")


def all_reduce_across_hosts(folder: Path) -> None:
    """Prints all-reduce times and rounding errors on two emulated hosts at 1 Gbit/s."""
    line = f"allreduce --model resnet18 {BACKENDS} {LINK}"
    float32_rows = measure_one_size(
        folder / "pairs.json", f"{line} --ranks 4 --wire-dtype none,float16"
    )
    float16_rows = {
        name.removesuffix(", float16"): row for name, row in float32_rows.items() if "16" in name
    }
    runs = {
        "2 ranks per host": float32_rows,
        "The same, in float16": float16_rows,
        "1 rank per host": measure_one_size(folder / "lone.json", line),
    }
    for rows in runs.values():
        rows["gloo in float32"] = (float32_rows if rows is float16_rows else rows)["gloo"]
    ratios = [("gradwire", "limit"), ("gloo in float32", "gradwire")]
    print_columns(runs, ["gradwire", "gloo", "MPICH", "limit"], ratios)
    errors = [f"{rows['gradwire'].relative_error:.1e}" for rows in (float32_rows, float16_rows)]
    print(f"gradwire's error against float64 is {errors[0]}, and in float16 {errors[1]}.\n")


def fast_links(folder: Path) -> None:
    """Prints all-reduce times and training steps on emulated hosts with fast links."""
    sizes = "1KiB,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,64MiB,256MiB"
    line = f"allreduce {BACKENDS} --emulate-hosts 2"
    runs = measure_sizes(folder / "unshaped.json", f"{line} --sizes {sizes} --budget 60s")
    titled = {format_size(size): rows for size, rows in runs.items()}
    shaped = f"{line} --sizes 64MiB --link 10gbit --budget 12s"
    titled["64 MiB at 10 Gbit/s"] = measure_one_size(folder / "10gbit.json", shaped)
    for hosts in ("2,2", "3", "4", "8", "3,1"):
        line = f"allreduce --backend gradwire,gloo --emulate-hosts {hosts} --budget 10s"
        runs = measure_sizes(folder / f"hosts-{hosts}.json", f"{line} --sizes 1KiB,1MiB,16MiB")
        titled |= {f"{format_size(size)}, hosts {hosts}": rows for size, rows in runs.items()}
    print_beside_peers(titled, ["gradwire", "gloo", "MPICH", "limit"])
    line = (
        "train --model mlp --batch-size 64 --emulate-hosts 2 --link 10gbit --backend gradwire,gloo"
    )
    out = measure_to(folder / "mlp.json", f"{line} --strategy ps,allreduce,ddp --budget 60s")
    rows = {name_of(row): row for row in load_rows(out)}
    ours = [f"{strategy} (gradwire)" for strategy in ("ps", "allreduce", "ddp")]
    pairs = [("ddp (gloo)", name) for name in ours]
    print_columns({"A step of mlp": rows}, [*ours, "ddp (gloo)", "none"], pairs)


def other_collectives(folder: Path) -> None:
    """Prints the time of each collective besides all-reduce, on one host and between two."""
    line = f"allreduce --op {','.join(OTHER_OPS)} --sizes 1KiB,16MiB {BACKENDS} --budget 60s"
    for title, hosts in (("One host", ""), ("Two emulated hosts", "--emulate-hosts 2")):
        titled: dict[str, Rows] = {}
        for row in load_rows(measure_to(folder / f"{title}.json", f"{line} {hosts}")):
            case = f"{row.benchmark}, {format_size(row.bytes)}"
            titled.setdefault(case, {})[short_name(row)] = row
        print(f"{title}:\n")
        print_beside_peers(titled, ["gradwire", "gloo", "MPICH"])


def training_on_ray(folder: Path) -> None:
    """Prints the step of the sharded server and of the central one, on Ray's object store."""
    line = "train --model mlp --batch-size 64 --backend ray --num-workers 2 --devices-per-worker 2"
    rows = measure_one_size(folder / "ray.json", f"{line} --strategy ps,simple --iters 40")
    print_columns({"A step of mlp on Ray": rows}, ["ps", "simple", "none"], [("simple", "ps")])


def fetching(folder: Path) -> None:
    """Prints how long each backend takes to fetch a tensor, and compares tcp with iperf3."""
    rows = measure_one_size(folder / "transfer.json", "transfer")
    measure_sizes(folder / "matmul.json", "matmul")
    (batches,) = by_shape(load_rows(folder / "matmul.json")).values()
    costs = overheads(batches)
    lines = []
    for name, row in sorted(rows.items(), key=lambda item: item[1].seconds.median):
        series = costs.get(name_of(row))
        overhead = format_seconds(series[0].seconds) if series else ""
        break_even = estimated_break_even(series) if series else None
        cells = [time_cell(rows, name), ratio_cell(rows, name, "gradwire")]
        lines.append([name_of(row), *cells, overhead, break_even or ""])
    titles = [
        "Backend",
        "128 MB",
        "/ gradwire",
        "Overhead of 4 MiB of weights",
        "Under 10% from batch",
    ]
    print_table(titles, lines)
    small, large = measure_sizes(
        folder / "large.json", "transfer --sizes 128MB,1280MB --backend gradwire --iters 5"
    ).values()
    growth = large["gradwire"].seconds.median / small["gradwire"].seconds.median
    print(f"At 1,280 MB gradwire takes {times(growth)} as long as at 128 MB.")
    tcp = measure_one_size(folder / "tcp.json", f"transfer --backend tcp {LINK} --iters 4")["tcp"]
    print(
        f"On an emulated 1 Gbit/s link tcp delivers {format_rate(tcp.bytes / tcp.seconds.median)}."
    )
    if not shutil.which("iperf3"):
        print("Install iperf3 to compare that with it.")
        return
    with LocalPool(LaunchConfig(ranks=2, timeout=60, emulated=(1, 1), links=(125e6,) * 2)) as pool:
        print(f"iperf3 delivers {format_rate(max(pool.call(probes.iperf3)))}.\n")


def backend_across_hosts() -> None:
    """Prints how the torch.distributed backend compares with Gloo on two emulated hosts."""
    print("One rank on each of two emulated hosts, on an unshaped link. Under 1x, Gloo is faster.")
    with LocalPool(LaunchConfig(ranks=2, timeout=600, emulated=(1, 1))) as pool:
        print(*pool.call(backend.across_hosts)[0], sep="\n")


def training(folder: Path) -> None:
    """Prints the time of a training step for several models and strategies."""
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
        rows = measure_one_size(folder / f"train-{number}.json", f"train --model {flags}")
        best = min(("ddp", "zero"), key=lambda name: rows[name].seconds.median)
        state = max(rows["ps"].optimizer_bytes) / max(rows["ddp"].optimizer_bytes)
        lines.append([title, *map(partial(time_cell, rows), names), ratio_cell(rows, best, "ps")])
        lines[-1].append(f"{state:.0%}")
    print_table(["A step", *names, "Best of ddp and zero / ps", "ps's state / ddp's"], lines)


def accuracy(folder: Path) -> None:
    """Prints the accuracy that the Fashion-MNIST example reaches with each strategy."""
    for strategy in ("ps", "allreduce", "simple"):
        flags = ["--strategy", strategy, "--checkpoint", folder / f"{strategy}.ckpt"]
        flags += ["--data", system_packages.fashion_mnist()]
        command = [sys.executable, HERE.parent / "examples/fashion_mnist.py", *flags]
        printed = subprocess.check_output(command, text=True, timeout=1800)
        print(f"{strategy}: {printed.splitlines()[-1]}")


def survey(folder: Path) -> None:
    """Prints how long `gradwire survey` takes."""
    measure_sizes(folder / "survey.json", "survey")


SECTIONS = {
    "sums": all_reduce_on_one_host,
    "hosts": all_reduce_across_hosts,
    "fast-links": fast_links,
    "collectives": other_collectives,
    "fetching": fetching,
    "backend-hosts": lambda _: backend_across_hosts(),
    "training": training,
    "training-ray": training_on_ray,
    "accuracy": accuracy,
    "survey": survey,
}

if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(HERE)  # The ranks import probes.py and backend.py.
    section, folder = parse_arguments(SECTIONS)
    SECTIONS[section](folder)
