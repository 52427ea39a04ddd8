"""`gradwire train`."""

import dataclasses
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gradwire.comm.algorithms.spec import parse_spec
from gradwire.errors import UsageError
from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.results.settings import settings_of
from gradwire.training.strategies.registry import OURS, STRATEGIES, TRAINED, strategy_of
from gradwire.units import LARGEST_SIZE, figures, format_seconds, parse_counts

if TYPE_CHECKING:
    from gradwire.benchmarks.train.cases import Train
    from gradwire.results.schema import Measurement
    from gradwire.training.plan import Plan


def _counts(workers: str | None, devices: int, ranks: int | None) -> list[int]:
    """The numbers of ranks to try. None are given if the launcher is to decide."""
    if workers is None:
        return []
    counts = [n * devices for n in parsing.parsed("--num-workers", workers, parse_counts)]
    if max(counts) > flags.MOST_RANKS:
        raise UsageError(f"--num-workers makes more than {flags.MOST_RANKS:,} ranks; ask for fewer")
    if ranks not in (None, max(counts)):
        raise UsageError(f"the workers have {max(counts)} ranks, not --ranks {ranks}; leave it out")
    return counts


def _plans(
    file: Path | None, given: dict[str, str | None], strategies: list[str], backends: list[str]
) -> "tuple[list[Plan], list[str], list[str]]":
    """With the strategies and backends. A file's strategy comes first, and others may be added."""
    from gradwire.training.plan import Plan

    if file:
        if flag := next((flag for flag, text in given.items() if text is not None), None):
            raise UsageError(f"--plan sets what {flag} would; give one of them")
        plan = Plan.load(file)
        if (plan.bucket_bytes or 0) > LARGEST_SIZE:
            raise UsageError(f"{file}: bucket_bytes is above {LARGEST_SIZE:,}; use a smaller size")
        return (
            [plan],
            [plan.strategy, *strategies],
            backends or [plan.backend] * (plan.backend != "auto"),
        )
    strategies = strategies or ["ps"]
    if given["--wire-dtype"] and not set(strategies) & set(OURS):
        raise UsageError(f"--wire-dtype needs one of {', '.join(OURS)} in --strategy")
    sizes = parsing.bucket_sizes(given["--bucket-bytes"])
    algorithms = parsing.training_algorithms(given["--algorithm"], strategies) or ["native"]
    wires = parsing.wire_dtypes(given["--wire-dtype"])
    tried = parsing.combinations(
        {"--algorithm": algorithms, "--bucket-bytes": sizes, "--wire-dtype": wires}
    )
    plans = [
        Plan(algorithm=algorithm, bucket_bytes=size, wire_dtype=wire)
        for algorithm, size, wire in tried
    ]
    return plans, strategies, backends


def _print_steps(bench: "Train", every: int, row: "Measurement", fresh: int) -> None:
    if not strategy_of(row).synchronises:
        return
    times = [time for turn in row.samples[-1] for time in turn]
    steps = zip([*enumerate(times, start=1)][-fresh:], bench.losses[-fresh:], strict=True)
    for (number, seconds), loss in steps:
        line = f"gradwire: step {number}: {format_seconds(seconds)}"
        if batch := settings_of(row).batch_size:
            line += f", {figures(row.ranks * batch / seconds)} samples a second"
        print(line + f", loss {loss:.4g}" * (number % every == 0), file=sys.stderr)


def train(
    *,
    model: flags.TrainedModel = "resnet101",
    batch_size: flags.BatchSize = None,
    strategy: flags.Strategies = None,
    num_workers: flags.Workers = None,
    devices_per_worker: flags.DevicesPerWorker = 1,
    bucket_bytes: flags.BucketSizes = None,
    algorithm: flags.Algorithms = None,
    wire_dtype: flags.WireDtypes = None,
    plan: flags.PlanFile = None,
    bench_flags: flags.BenchFlags,
    rank_flags: flags.RankFlags,
    trace_file: flags.TraceFile = None,
    all_reduce_alg: flags.OldText = "simple",
    stats_interval: flags.OldCount = None,
) -> int:
    """Time training steps under each strategy, and show where their time goes."""
    counts = _counts(num_workers, devices_per_worker, rank_flags.ranks)
    ranks = max(counts, default=rank_flags.ranks)
    request = Request.of(dataclasses.replace(rank_flags, ranks=ranks), bench_flags)
    given = {"--bucket-bytes": bucket_bytes, "--algorithm": algorithm, "--wire-dtype": wire_dtype}
    plans, strategies, backends = _plans(
        plan, given, parsing.chosen("--strategy", strategy, TRAINED), request.backends
    )
    parsing.parsed(
        "--all-reduce-alg", all_reduce_alg, partial(parse_spec, ranks=devices_per_worker)
    )
    if all_reduce_alg != "simple" and not any(
        "all_reduce_alg" in STRATEGIES[name].options for name in strategies
    ):
        print("gradwire: --all-reduce-alg has no effect without --strategy simple", file=sys.stderr)
    request = dataclasses.replace(request, backends=backends or ["gloo"])  # which needs no MPI
    with request.context(trains=True) as context:
        from gradwire.benchmarks.train.cases import Train
        from gradwire.benchmarks.train.configs import auto_backend, configs, stock_backend
        from gradwire.benchmarks.train.report import REPORT
        from gradwire.harness.backends import select_backends
        from gradwire.harness.run import Run, schedule_of
        from gradwire.harness.workload import training_workload
        from gradwire.options.outputs import checked_outputs
        from gradwire.system.files import save_json
        from gradwire.tracing.chrome_trace import TracedCase, chrome_trace

        launch, counts = context.launch, counts or [context.launch.ranks]
        if launch.ranks % devices_per_worker:
            raise UsageError(
                f"{launch.ranks} ranks make no workers of {devices_per_worker}; give --num-workers"
            )
        parsing.specs([each.algorithm for each in plans], min(counts))
        workload = training_workload(model, batch_size, launch.ranks)
        files = {"--out": rank_flags.out, "--trace-file": trace_file}
        out, trace_file = checked_outputs(files, model, request.logdir, [plan] if plan else [])
        traced_cases: list[TracedCase] | None = [] if trace_file else None
        selection = select_backends(
            launch, context.home, backends or [auto_backend(launch)], request.mpiexecs
        )
        stock = None if backends else stock_backend(launch)
        tried = configs(selection, [*dict.fromkeys([*strategies, "none"])], plans, counts, stock)
        bench = Train(
            workload=workload,
            launch=launch,
            home=context.home,
            configs=tried,
            batch=batch_size or 1,
            named=bool(backends),
            devices=devices_per_worker,
            inside=all_reduce_alg,
            apart=True,
            traced_cases=traced_cases,
        )
        told = partial(_print_steps, bench, stats_interval or 10) if len(tried) == 2 else None
        run = Run.checked(request, context, [REPORT], out, bench.workload.facts, told)
        status = run.show(bench.sources, bench.plan, schedule_of(request, 10 + 6 * len(tried), 1))
        if trace_file and traced_cases:
            save_json(chrome_trace(traced_cases), trace_file)
        return status


SPEC = BenchmarkSpec("train", train, "gradwire.benchmarks.train.report:REPORT")
