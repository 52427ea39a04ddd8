"""The plan that `gradwire tune` picks, measured afresh beside the default and a full grid.

The grid runs in parts, since each point holds a model. The tuned plan is in every part.
"""

import time
from collections.abc import Iterator
from itertools import product

from runs import folder, must, table

from gradwire import Plan
from gradwire.benchmarks.train.advice import plan_fields
from gradwire.benchmarks.train.cases import Train
from gradwire.benchmarks.train.configs import TrainConfig
from gradwire.benchmarks.tune.candidates import Candidate, Space
from gradwire.harness.cases import Schedule
from gradwire.harness.coordinator import Coordinator
from gradwire.harness.launching import LaunchContext, open_launcher
from gradwire.harness.run import new_result
from gradwire.harness.workload import Workload, training_workload
from gradwire.options.flags import RankFlags
from gradwire.results.comparison import within_run
from gradwire.results.ranking import name_of
from gradwire.results.schema import Measurement
from gradwire.results.statistics import clearly_faster
from gradwire.training.strategies.registry import OURS

MODEL, BATCH, PART, ROUNDS = "mlp", 64, 20, 6
BACKENDS = ["gradwire", "gloo", "tcp"]
PLACES = {"One host": {}, "Two emulated hosts, 2 Gbit/s": {"emulate_hosts": "2", "link": "2gbit"}}


def grid(workload: Workload) -> Iterator[Plan]:
    space = Space(workload, 2, "gradwire", "gloo", [*OURS], BACKENDS, [], [], [])
    ways = [("allreduce", each) for each in ("native", "ring", "halving", "ps")]
    for (strategy, algorithm), backend in product(
        [*ways, ("ps", "native"), ("simple", "native")], BACKENDS
    ):
        plain = Candidate.of(strategy, backend, algorithm)
        yield from (each.plan for each in (plain, *space.with_buckets(plain)))


def measure(site: LaunchContext, workload: Workload, plans: list[Plan]) -> list[Measurement]:
    tried = [TrainConfig(plan.strategy, plan, 2, site.home) for plan in plans]
    bench = Train(workload, site.launch, site.home, tried, BATCH, examined=False)
    result, schedule = new_result(site), Schedule(0, time.monotonic(), ROUNDS)
    Coordinator(result, bench.sources, bench.plan, schedule, lambda _: None, lambda *_: None).run()
    return result.measurements


def main() -> None:
    into, workload, lines = folder(), training_workload(MODEL, BATCH), []
    points = [*grid(workload)]
    for number, (place, options) in enumerate(PLACES.items()):
        file = into / f"plan-{number}.json"
        if not file.exists():
            flags = [f"--{name}={value}" for name, value in options.items()]
            print(must(f"tune --model {MODEL} --batch-size {BATCH} --plan-out", file, *flags))
        tuned = Plan.load(file)
        if tuned.backend == "auto":
            tuned = Plan(**vars(tuned) | {"backend": "gradwire"})
        others, pairs = [plan for plan in points if plan != tuned], []
        with open_launcher(RankFlags(**options), ["gloo"], trains=True) as site:
            for start in range(0, len(others), PART):
                ours, *rest = measure(site, workload, [tuned, *others[start : start + PART]])
                pairs += [(within_run(row, ours).value, row, ours) for row in rest]
        gain = next((ratio for ratio, row, _ in pairs if not plan_fields(row)), 1)
        ratio, best, ours = min(pairs, key=lambda pair: pair[0])
        beaten = sum(clearly_faster(row.seconds, mine.seconds) for _, row, mine in pairs)
        closest = f"{name_of(best)}, {ratio:.2f}"
        lines.append([place, name_of(ours), f"{gain:.2f}", closest, f"{beaten} of {len(pairs)}"])
    titles = ["", "Tuned plan", "Default / tuned", "Best other point / tuned", "Clearly faster"]
    table(titles, lines)


if __name__ == "__main__":
    main()
