"""Measures how often `gradwire watch` names a planted cause, and what it costs the job.

python benchmarks/watching.py delays|faults|overhead [FOLDER]
"""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

from planted import CAUSES, DELAY
from runs import parse_arguments, print_table, run_gradwire

import gradwire
from gradwire.results.environment import Environment, environment_of
from gradwire.results.schema import Finding
from gradwire.tracing.findings import job_findings

PLANTED = Path(__file__).with_name("planted.py")
RUNS = int(os.getenv("RUNS", "20"))
# The first section has the causes that hold up a step outside its collectives.
DELAYS = ["healthy", *[*CAUSES][:6], "gc-pauses"]
FAULTS = [*(cause for cause in CAUSES if cause not in DELAYS), "slow-link"]
# A step of about 50 ms with 10 collectives: DDP's one bucket, and nine of the script's own.
TIMED_JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer, metric = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(1)
times = []
for inputs in torch.utils.data.DataLoader([torch.randn(64, 256)] * 160, batch_size=None):
    times.append(time.perf_counter())
    optimizer.zero_grad()
    loss, until = model(inputs).square().mean(), time.thread_time() + 0.041
    while time.thread_time() < until:  # the same work however fast the machine is just now
        inputs @ inputs.T
    loss.backward()
    optimizer.step()
    for _ in range(9):
        dist.all_reduce(metric)
if dist.get_rank() == 0:
    print((times[-1] - times[10]) / (len(times) - 11))
dist.destroy_process_group()
time.sleep(0.2)  # Gloo's threads abort the process if they free a tensor while Python exits
"""


def findings_on_a_slow_link(out: Path) -> list[Finding]:
    """Runs the job on a link of 1 Gbit/s, and judges it as if that were sold as 10 Gbit/s."""
    job = [sys.executable, PLANTED, "exposed-communication", "--width=1000000", "--steps=15"]
    run_gradwire("watch --emulate-hosts 2 --link 1gbit --out", out, "--", *job)
    return job_findings(gradwire.load_result(out).job, Environment(link_bytes_per_second=1.25e9))


def findings_of_runs(cause: str, folder: Path) -> list[list[Finding]]:
    """Runs the job with this cause `RUNS` times, and returns each run's findings."""
    out = folder / f"{cause}.json"
    if cause == "slow-link":
        return [findings_on_a_slow_link(out) for _ in range(RUNS)]
    run_gradwire("watch --hang-after 2s --out", out, "--", sys.executable, PLANTED, *[cause] * RUNS)
    result = gradwire.load_result(out)
    jobs = [*result.earlier_attempts, result.job]
    return [job_findings(job, environment_of(result)) for job in jobs]


def causes(names: list[str], folder: Path) -> None:
    """Prints how often each cause was named with the right ranks, and what else was reported."""
    lines, delay = [], ""
    for cause in names:
        expected = {**CAUSES, "slow-link": ("slow-link", [])}.get(cause)
        runs = findings_of_runs(cause, folder)
        named = [[e for e in run if (e.id, [*e.ranks]) == expected] for run in runs]
        others = [
            {each.id for each in run if each.severity != "info" and each not in right}
            for run, right in zip(runs, named, strict=True)
        ]
        ids = ", ".join(sorted(set().union(*others)))
        right = f"{sum(map(bool, named))} of {len(runs)}" if expected else ""
        lines.append([cause, right, f"{sum(map(bool, others))} {f'({ids})' * bool(ids)}"])
        if cause == "straggler":
            errors = [abs(found[0].seconds / DELAY - 1) for found in named if found]
            delay = f"median error of {median(errors):.0%}, and at worst {max(errors):.0%}"
    print_table(["Planted cause", "Named, with the right ranks", "Runs with other warnings"], lines)
    if delay:
        print(f"The straggler's delay of {DELAY * 1e3:g} ms was measured with a {delay}.")


def overhead(folder: Path) -> None:
    """Prints the step time with and without `watch`, from runs that take turns."""
    (folder / "job.py").write_text(TIMED_JOB)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    plain = [sys.executable, *launcher, folder / "job.py"]
    watched = [sys.executable, "-m", "gradwire", "watch", "--out", folder / "a.json", "--", *plain]
    times: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(RUNS // 2):
        for is_watched in (pair % 2 == 0, pair % 2 == 1):
            command = watched if is_watched else plain
            run = subprocess.run(command, capture_output=True, check=True, timeout=300)
            times[is_watched].append(float(run.stdout))
    ratios = [a / b - 1 for a, b in zip(times[True], times[False], strict=True)]
    print(
        f"A step takes {median(times[False]) * 1e3:.1f} ms alone. Over {len(ratios)} pairs of "
        f"runs, watch adds {fmean(ratios):+.1%}, with a standard error of "
        f"{stdev(ratios) / len(ratios) ** 0.5:.1%}."
    )
    command = ["watch --hang-after 5s --exit-on-hang --ranks 2 --out", folder / "hang.json", "--"]
    run_gradwire(*command, sys.executable, PLANTED, "hang")
    message = gradwire.load_result(folder / "hang.json").job.stall.message
    print(message.partition(". ")[0] + ", at --hang-after 5s.")


if __name__ == "__main__":
    sections = {"delays": partial(causes, DELAYS), "faults": partial(causes, FAULTS)}
    sections["overhead"] = overhead
    section, folder = parse_arguments(sections)
    start = time.monotonic()
    sections[section](folder)
    print(f"That took {time.monotonic() - start:.0f} s.")
