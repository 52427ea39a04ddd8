"""Times `gradwire import` beside Holistic Trace Analysis (HTA), and measures how it scales.

    python benchmarks/importing.py peer|scaling [FOLDER]

Each tool runs as a whole command, from its start to its answer. HTA works out the same device
totals, and is installed into build/hta the first time. TRACES names more folders of traces to
compare on, separated by colons.
"""

import compileall
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from gpu_trace import MadeUpJob
from runs import parse_arguments, print_table

HTA = Path(__file__).resolve().parents[1] / "build/hta"
HTA_TOTALS = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_comm_comp_overlap(visualize=False))
"""
ROUNDS = 3


def measure(command: list[object]) -> tuple[float, int]:
    """Returns a command's seconds, and the most memory that any one of its processes held."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def medians(*commands: list[object]) -> list[tuple[float, float]]:
    """Runs the commands in turns, and returns each one's median seconds and bytes."""
    rounds = [[*map(measure, commands)] for _ in range(ROUNDS)]
    return [
        (median(s for s, _ in runs), median(b for _, b in runs))
        for runs in zip(*rounds, strict=True)
    ]


def ours(traces: Path) -> list[object]:
    return [sys.executable, "-m", "gradwire", "import", traces]


def size_of(traces: Path) -> str:
    return f"{sum(each.stat().st_size for each in traces.iterdir()) / 1e6:,.0f} MB"


def made_up(folder: Path, ranks: int, steps: int) -> Path:
    return MadeUpJob(ranks=ranks, steps=steps, layers=1000, buckets=20).write(folder / "traces")


def peer(folder: Path) -> None:
    if not (HTA / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", HTA], check=True, timeout=300)
        install = ["-m", "pip", "install", "--quiet", "HolisticTraceAnalysis==0.5.0", "pandas<3"]
        subprocess.run([HTA / "bin/python", *install], check=True, timeout=900)
        (HTA / "installed").touch()
    lines = []

    def compare(name: str, traces: Path) -> None:
        own, theirs = medians(ours(traces), [HTA / "bin/python", "-c", HTA_TOTALS, traces])
        cells = [f"{seconds:.2f} s, {peak / 1e6:,.0f} MB" for seconds, peak in (own, theirs)]
        lines.append([name, size_of(traces), *cells, f"{theirs[0] / own[0]:.1f}x"])

    for given in filter(None, os.getenv("TRACES", "").split(":")):
        compare(Path(given).name, Path(given))
    for ranks, steps in ((1, 30), (1, 90), (8, 15)):
        compare(
            f"made up, {ranks} rank{'s' * (ranks > 1)}", traces := made_up(folder, ranks, steps)
        )
        shutil.rmtree(traces)
    print_table(["Traces", "On disk", "gradwire", "HTA", "HTA / gradwire"], lines)


def scaling(folder: Path) -> None:
    lines = []
    for ranks, steps in ((1, 60), (1, 600), (8, 6), (64, 6)):
        ((seconds, peak),) = medians(ours(traces := made_up(folder, ranks, steps)))
        lines.append([ranks, steps, size_of(traces), f"{seconds:.2f} s", f"{peak / 1e6:,.0f} MB"])
        shutil.rmtree(traces)
    print_table(["Ranks", "Steps", "On disk", "Time", "Memory"], lines)


if __name__ == "__main__":
    section, folder = parse_arguments(["peer", "scaling"])
    # pip has compiled HTA's files, but not those of a checkout.
    compileall.compile_dir(HTA.parents[1] / "src", quiet=1)
    {"peer": peer, "scaling": scaling}[section](folder)
