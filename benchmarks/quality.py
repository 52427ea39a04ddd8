"""Measures what each lossy option costs in quality, and how soon it reaches a given loss.

    python benchmarks/quality.py fashion|text [FOLDER]

Every method trains with three seeds, on two emulated hosts at 200 Mbit/s. Runs that FOLDER holds
are not repeated.
"""

import json
import os
from pathlib import Path
from statistics import fmean

import quality_job
from quality_tasks import TASKS
from runs import parse_arguments, print_table

from gradwire.launch.config import LaunchConfig
from gradwire.launch.local.pool import LocalPool

SEEDS = (0, 1, 2)
METHODS = [*quality_job.HOOKS, *quality_job.PLANS]
# The losses to reach are those of exact training at its end, and this much higher.
MARGINS = (0.2, 0.03)
Curve = list[list[float]]


def _measure(task: str, folder: Path) -> dict[str, list[Curve]]:
    """Returns each method's curves. The methods take turns, so that drift hits all alike."""
    curves: dict[str, list[Curve]] = {method: [] for method in METHODS}
    launch = LaunchConfig(ranks=2, timeout=600, emulated=(1, 1), links=(25e6,) * 2)
    with LocalPool(launch) as pool:
        for seed in SEEDS:
            for method in METHODS:
                if not (file := folder / f"{task}, {method}, {seed}.json").exists():
                    file.write_text(json.dumps(pool.call(quality_job.train, task, method, seed)[0]))
                curves[method].append(json.loads(file.read_text()))
    return curves


def _time_to(loss: float, curves: list[Curve]) -> str:
    """Formats the mean time after which a method first had this loss."""
    times = [next((at for at, value, _ in curve if value <= loss), None) for curve in curves]
    if not (reached := [each for each in times if each]):
        return "never"
    some = f", in {len(reached)} of {len(times)}" * (len(reached) < len(times))
    return f"{fmean(reached):.1f} s{some}"


def _spread(values: list[float], form: str) -> str:
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main(task: str, folder: Path) -> None:
    curves = _measure(task, folder)
    exact = fmean(curve[-1][1] for curve in curves["DDP"])
    goals = [exact * (1 + margin) for margin in MARGINS]
    lines = []
    for method, own in curves.items():
        seconds, losses, accuracies = zip(*(curve[-1] for curve in own), strict=True)
        quality = [_spread(losses, ".3f"), _spread([100 * each for each in accuracies], ".2f")]
        lines.append(
            [method, *quality, f"{fmean(seconds):.1f} s", *(_time_to(g, own) for g in goals)]
        )
    titles = ["Held-out loss", "Accuracy, %", f"{TASKS[task].steps:,} steps"]
    print_table(["", *titles, *(f"To a loss of {goal:.3f}" for goal in goals)], lines)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # The ranks import quality_job.py.
    main(*parse_arguments(TASKS))
