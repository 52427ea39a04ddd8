"""Measures the plan that `gradwire tune` picks afresh, beside the default and a full grid.

    python benchmarks/tuning.py local|link [FOLDER]

The grid is measured a few plans at a time, since each plan holds a copy of the model. The tuned
plan is measured again with each batch of plans.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from runs import parse_arguments, print_table, run_or_exit

from gradwire import Plan
from gradwire.benchmarks.train.advice import plan_of
from gradwire.benchmarks.train.cases import Train
from gradwire.benchmarks.train.configs import TrainConfig
from gradwire.benchmarks.tune.candidates import Candidate, SearchSpace
from gradwire.harness.cases import Schedule
from gradwire.harness.launching import start_run
from gradwire.harness.run import Run
from gradwire.harness.workload import Workload, training_workload
from gradwire.options.flags import BenchFlags, RankFlags
from gradwire.results.comparison import compare
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.training.strategies.registry import OURS, STRATEGIES, lossless
from gradwire.units import format_seconds

MODEL, BATCH, PLANS_AT_ONCE, ROUNDS = "mlp", 64, 20, 6
BACKENDS = ["gradwire", "gloo", "tcp"]
# The title and the rank flags of each section.
SECTIONS = {
    "local": ("One host", {}),
    "link": ("Two emulated hosts, 2 Gbit/s", {"emulate_hosts": "2", "link": "2gbit"}),
}


def grid(workload: Workload) -> Iterator[Plan]:
    """Yields a plan for each strategy, algorithm, backend and distinct bucket size."""
    space = SearchSpace(workload, 2, "gradwire", "gloo", lossless(OURS), BACKENDS, [], [], [])
    allreduces = [("allreduce", name) for name in ("native", "ring", "halving", "ps")]
    for (strategy, algorithm), backend in product(
        [*allreduces, ("ps", "native"), ("simple", "native")], BACKENDS
    ):
        plain = Candidate.of(strategy, backend, algorithm)
        yield from (candidate.plan for candidate in (plain, *space.with_buckets(plain)))


def measure(run: Run, workload: Workload, plans: list[Plan]) -> list[Measurement]:
    """Times a training step with each plan, in turns, and returns a row for each."""
    configs = [TrainConfig(STRATEGIES[plan.strategy], plan, 2, run.main_pool) for plan in plans]
    bench = Train(run.launch, run.backends(), workload, configs, BATCH, analysed=False)
    run.measure(bench, Schedule(0, time.monotonic(), ROUNDS), run.progress)
    return run.result.measurements[-len(plans) :]


def step_line(row: Measurement) -> list[object]:
    """Returns a table row with a plan's name, its median step time and the 95% interval."""
    step = row.seconds
    bounds = " to ".join(format_seconds(each) for each in (step.low, step.high) if each)
    return [name_of(row), format_seconds(step.median), bounds]


def main() -> None:
    section, folder = parse_arguments(SECTIONS)
    title, options = SECTIONS[section]
    workload, file = training_workload(MODEL, BATCH), folder / f"plan-{section}.json"
    if not file.exists():
        flags = [f"--{name}={value}" for name, value in options.items()]
        print(run_or_exit(f"tune --model {MODEL} --batch-size {BATCH} --plan-out", file, *flags))
    tuned = Plan.load(file)
    if tuned.backend == "auto":
        tuned = replace(tuned, backend="gradwire")
    others, pairs = [plan for plan in grid(workload) if plan != tuned], []
    with start_run(RankFlags(**options), BenchFlags(backend=BACKENDS), trains=True) as run:
        for start in range(0, len(others), PLANS_AT_ONCE):
            ours, *rest = measure(run, workload, [tuned, *others[start : start + PLANS_AT_ONCE]])
            pairs += [(compare(row, ours), row) for row in rest]
            print_table(["Plan", "Step", "95% interval"], [*map(step_line, [ours, *rest])])
    gain = next((found.ratio for found, row in pairs if plan_of(row) == Plan()), 1)
    ratio, best = min(((found.ratio, row) for found, row in pairs), key=lambda pair: pair[0])
    faster = sum(found.verdict == "faster" for found, _ in pairs)
    closest = f"{name_of(best)}, {ratio:.2f}"
    titles = ["", "Tuned plan", "Default / tuned", "Best other point / tuned", "Clearly faster"]
    line = [title, name_of(ours), f"{gain:.2f}", closest, f"{faster} of {len(pairs)}"]
    print_table(titles, [line])


if __name__ == "__main__":
    main()
