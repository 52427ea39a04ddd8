"""Measures what `gradwire tune -- COMMAND` gains on jobs that were not written for it.

    python benchmarks/tuning_jobs.py plain|trainer [FOLDER]

`trainer` downloads distilbert/distilgpt2 from the model hub.
"""

import re
import sys
import time
from pathlib import Path

from runs import parse_arguments, print_table, run_or_exit

from gradwire import Plan, load_result
from gradwire.benchmarks.tune.job_report import confirmed_pair, winner_of
from gradwire.results.comparison import compare
from gradwire.results.throughput import mean_step
from gradwire.training.plan_code import plan_arguments
from gradwire.units import format_seconds, times

HERE = Path(__file__).resolve().parent
# The flags of `tune`, and those of the job.
PLAIN = {
    "40 MB, one host": ("--ranks 2", ""),
    "40 MB, two hosts at 1 Gbit/s, lossy types named": (
        "--emulate-hosts 2 --link 1gbit --wire-dtype float16,int8,int4",
        "",
    ),
    "Compute-bound, one host": ("--ranks 2", "--width 256 --batch 8192"),
}
TITLES = ["Job", "Tuning took", "As written", "Best candidate", "Gain (95% interval)", "Advice"]


def tune(name: str, flags: str, command: list[object], folder: Path) -> list[object]:
    """Tunes a command, leaves the plan in `folder`, and returns a line of the table."""
    out = folder / (re.sub(r"\W+", "-", name) + ".json")
    files = ["--out", out, "--plan-out", folder / "plan.json"]
    start = time.monotonic()
    run_or_exit(f"tune --yes {flags}", *files, "--", *command)
    seconds, result = time.monotonic() - start, load_result(out)
    written, best = confirmed_pair(result)
    ratio, low, high, _ = compare(written, best)
    advice = plan_arguments(Plan.load(files[3])) if winner_of(result) else "No clear gain"
    steps = [format_seconds(mean_step(row)) for row in (written, best)]
    return [name, f"{seconds:.0f} s", *steps, f"{times(ratio)} ({low:.2f} to {high:.2f})", advice]


def plain(folder: Path) -> None:
    job = [sys.executable, HERE / "plain_job.py"]
    lines = [tune(name, ours, [*job, *its.split()], folder) for name, (ours, its) in PLAIN.items()]
    print_table(TITLES, lines)


def trainer(folder: Path) -> None:
    """Watches and tunes the example, and then trains with the plan."""
    job = [sys.executable, HERE.parent / "examples/hf_trainer.py", "--output", folder / "saved"]

    def watch(*flags: object) -> list[str]:
        out = folder / "watched.json"
        printed = run_or_exit("watch --ranks 2", *flags, "--out", out, "--", *job)
        loss = re.findall(r"held-out loss: (\S+)", printed)[0]
        return [format_seconds(load_result(out).job.step_seconds), loss]

    written = watch()
    print_table(TITLES, [tune("distilgpt2", "--ranks 2 --budget 400s", job, folder)])
    lines = [["As written", *written], ["With the plan", *watch("--plan", folder / "plan.json")]]
    print_table(["40 steps", "Step", "Held-out loss"], lines)


if __name__ == "__main__":
    sections = {"plain": plain, "trainer": trainer}
    section, results = parse_arguments(sections)
    sections[section](results)
