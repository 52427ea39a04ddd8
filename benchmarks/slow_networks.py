"""Measures the speed of the lossy options on a slow link, and that of the codec.

python benchmarks/slow_networks.py steps|codec [FOLDER]
"""

import statistics
import time
from pathlib import Path

import torch
from figures import ratio_cell, time_cell
from runs import load_rows, measure_to, parse_arguments, print_table

from gradwire import Plan
from gradwire.comm.quantization import codec
from gradwire.comm.wire import BLOCK
from gradwire.results.ranking import name_of
from gradwire.units import format_size

TRAIN = "train --model mlp --batch-size 64 --emulate-hosts 2"


def _print_steps(out: Path, line: str) -> None:
    """Prints each row's step beside stock DDP's and its fp16 hook's, with the bytes on the link."""
    rows = {name_of(row): row for row in load_rows(measure_to(out, line))}
    exact = rows["ddp (gloo)"].link_bytes
    lines = [
        [
            name,
            time_cell(rows, name),
            ratio_cell(rows, "ddp (gloo)", name),
            ratio_cell(rows, "ddp (gloo, float16)", name),
            *(
                ["", ""]
                if name == "none"
                else [format_size(row.link_bytes), f"{exact / row.link_bytes:.2f}x"]
            ),
        ]
        for name, row in rows.items()
    ]
    print(f"`gradwire {line}`\n")
    print_table(["", "Step", "DDP / it", "fp16 hook / it", "On both links", "DDP's / its"], lines)


def steps(folder: Path) -> None:
    """Prints a step of `mlp` with each lossy option, on a slow link and on a fast one."""
    lossy = "--wire-dtype int8,int4 --budget 100s"
    _print_steps(
        folder / "slow.json", f"{TRAIN} --link 200mbit --strategy allreduce,ps,ddp {lossy}"
    )
    # Here there is little to gain, and quantising may cost more than it saves.
    lossy = "--wire-dtype none,int8 --budget 40s"
    _print_steps(folder / "fast.json", f"{TRAIN} --link 10gbit --strategy allreduce,ddp {lossy}")
    lines = []
    for number, fields in enumerate(
        [{}, {"wire_dtype": "int4"}, {"wire_dtype": "int4", "overlap_steps": 5}]
    ):
        Plan(strategy="diloco", **fields).save(plan := folder / f"plan-{number}.json")
        line = f"{TRAIN} --link 200mbit --plan {plan} --iters 10"
        out = folder / f"diloco-{number}.json"
        rows = {row.settings["strategy"]: row for row in load_rows(measure_to(out, line))}
        cells = [*(time_cell(rows, name) for name in rows), ratio_cell(rows, "diloco", "none")]
        lines.append([name_of(rows["diloco"]), *cells, format_size(rows["diloco"].link_bytes)])
    print_table(["", "Mean step", "With no synchronisation", "Ratio", "On both links"], lines)


def codec_speed(_: Path) -> None:
    """Prints how many GB of float32 one core encodes and decodes in a second, out of its caches."""
    torch.set_num_threads(1)
    source = torch.randn(2**26 // BLOCK, BLOCK)
    values, lines = source.clone(), []
    versions = {
        "C++": (codec.quantize_, codec.dequantize),
        "torch": (codec.plain_quantize_, codec.plain_dequantize),
    }
    for bits in (8, 4):
        seconds: dict[str, list[tuple[float, float]]] = {name: [] for name in versions}
        for _ in range(5):
            for name, (encode, decode) in versions.items():
                values.copy_(source)
                start = time.perf_counter()
                encoded = encode(values, bits)
                middle = time.perf_counter()
                decode(encoded, values, bits)
                seconds[name].append((middle - start, time.perf_counter() - middle))
                assert (values - source).abs().max() < 3.5 / (2 ** (bits - 1) - 1)
        for name, pairs in seconds.items():
            rates = [source.nbytes / statistics.median(e) / 1e9 for e in zip(*pairs, strict=True)]
            lines.append([f"int{bits}, {name}", *(f"{rate:.2g} GB/s" for rate in rates)])
    print_table([f"{format_size(source.nbytes)} of float32", "Encoding", "Decoding"], lines)


SECTIONS = {"steps": steps, "codec": codec_speed}

if __name__ == "__main__":
    section, folder = parse_arguments(SECTIONS)
    SECTIONS[section](folder)
