"""Measures how far the replays of a watched DDP job are from real runs with the same change.

    python benchmarks/replaying.py links|changes [FOLDER]

Each job is watched on two emulated hosts. `predict --from` then answers for a change, and the job
is run with that change to see.
"""

import sys
from pathlib import Path
from statistics import median

from runs import load_rows, parse_arguments, print_table, run_or_exit

import gradwire

JOB = Path(__file__).with_name("replayed_job.py")
MODELS = ["mlp 256", "resnet18 4", "transformer 2"]
AT_2_GBIT, AT_1_GBIT = "--emulate-hosts 2 --link 2gbit", "--emulate-hosts 2 --link 1gbit"
# The job and its hosts as watched, the flags of `predict`, and the job and its hosts to check with.
LINKS = [
    (model, AT_2_GBIT, f"--link {link}", model, f"--emulate-hosts 2 --link {link}")
    for model in MODELS
    for link in ("1gbit", "500mbit", "200mbit")
]
CHANGES = [
    case
    for model in MODELS
    for case in (
        (model, AT_1_GBIT, "--link 2gbit", model, AT_2_GBIT),
        (model, "--ranks 2", "--hosts 2 --ranks-per-host 1 --link 1gbit", model, AT_1_GBIT),
        (model, AT_1_GBIT, "--bucket-bytes 4MiB", f"{model} --bucket-mb 4", AT_1_GBIT),
        (model, AT_1_GBIT, "--wire-dtype float16", f"{model} --float16", AT_1_GBIT),
        (model, AT_1_GBIT, "--accumulate 3", f"{model} --accumulate 3", AT_1_GBIT),
        (f"{model} --delay 0.2", AT_1_GBIT, "--without-straggler", model, AT_1_GBIT),
    )
]


def watched(job: str, hosts: str, folder: Path) -> Path:
    """Returns the result of watching 15 steps of the job. It runs only once."""
    out = folder / f"{job} {hosts}.json".replace(" ", "_")
    if not out.exists():
        run_or_exit(f"watch --steps 15 {hosts} --out", out, "--", sys.executable, JOB, *job.split())
    return out


def main() -> None:
    sections = {"links": LINKS, "changes": CHANGES}
    section, folder = parse_arguments(sections)
    lines, errors, replay_errors = [], [], {}
    for job, hosts, flags, real_job, real_hosts in sections[section]:
        source, out = watched(job, hosts, folder), folder / "predicted.json"
        run_or_exit(f"predict {flags} --from", source, "--out", out)
        as_it_was, changed = load_rows(out)
        real = gradwire.load_result(watched(real_job, real_hosts, folder)).job.step_seconds
        replay_errors[source] = as_it_was.prediction.replay_error
        errors.append(changed.seconds.median / real - 1)
        before = (
            f"{as_it_was.prediction.measured_seconds * 1e3:,.0f} ({replay_errors[source]:+.1%})"
        )
        lines.append(
            [job.split()[0], before, f"`{flags}`", f"{real * 1e3:,.0f} ({errors[-1]:+.1%})"]
        )
    print_table(
        [
            "Model",
            "Watched ms (error of the replay)",
            "Change",
            "Real ms (error of the prediction)",
        ],
        lines,
    )
    sizes = [*map(abs, errors)]
    print(
        f"The replays as it was are within {max(map(abs, replay_errors.values())):.1%}. Of "
        f"{len(sizes)} predictions, the median error is {median(sizes):.1%}, and the worst "
        f"{max(sizes):.1%}."
    )


if __name__ == "__main__":
    main()
