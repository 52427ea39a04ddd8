"""Defines the command `gradwire train` and its flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gradwire.comm.wire import QUANTIZED_BITS
from gradwire.errors import UsageError
from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.results.schema import Measurement
from gradwire.results.settings import settings_of
from gradwire.system.messages import print_message
from gradwire.training.plan import OUTER_FIELDS, Plan
from gradwire.training.strategies.registry import STRATEGIES, TRAINED, strategy_of
from gradwire.units import LARGEST_SIZE, figures, format_seconds, parse_counts, parse_dtype

if TYPE_CHECKING:
    from gradwire.benchmarks.train.cases import Train


@dataclass(frozen=True, kw_only=True)
class _TrainFlags(flags.BenchFlags):
    """Holds the benchmark flags, with training's own help for `--backend`."""

    backend: Annotated[
        flags.Names,
        flags.backends_option(
            "The default is gradwire, or gloo for PyTorch's own strategies; on GPUs it is nccl."
        ),
    ] = None


def _rank_counts(workers: Sequence[int], devices: int, ranks: int | None) -> list[int]:
    """Returns the numbers of ranks to try. The list is empty if the launcher is to decide."""
    counts = [count * devices for count in workers]
    if counts and max(counts) > flags.MOST_RANKS:
        raise UsageError(f"--num-workers makes more than {flags.MOST_RANKS:,} ranks; ask for fewer")
    if counts and ranks not in (None, max(counts)):
        raise UsageError(f"the workers have {max(counts)} ranks, not --ranks {ranks}; leave it out")
    return counts


def _parse_training_dtype(text: str) -> str:
    if (dtype := parse_dtype(text)) not in ("float32", "bfloat16"):
        raise UsageError(f"a model cannot be trained in {dtype} here; use float32 or bfloat16")
    return dtype


def _load_plan(file: Path, plan_flags: dict[str, Any]) -> Plan:
    """Returns the plan in `file`, and refuses any flag that would set one of its fields."""
    if given := [flag for flag, value in plan_flags.items() if value]:
        raise UsageError(f"--plan sets what {given[0]} would; give one of them")
    plan = Plan.load(file)
    if (plan.bucket_bytes or 0) > LARGEST_SIZE:
        raise UsageError(f"{file}: bucket_bytes is above {LARGEST_SIZE:,}; use a smaller size")
    return plan


def _combine_plans(plan_flags: dict[str, Any], strategies: list[str]) -> list[Plan]:
    """Returns a plan for each combination of the algorithms, bucket sizes and wire types."""
    if plan_flags["--wire-dtype"]:
        parsing.require_strategy_with("wire_dtype", strategies)
    if set(plan_flags["--algorithm"] or ()) - {"native"}:
        parsing.require_strategy_with("algorithm", strategies)
    lists = {flag: values or [None] for flag, values in plan_flags.items()}
    plans = []
    for algorithm, size, wire in parsing.combinations(lists):
        # A quantised wire type has its own algorithm. Plan refuses it if none of the rows is that.
        if wire in QUANTIZED_BITS and "native" in lists["--algorithm"]:
            algorithm = None
        plans.append(Plan(algorithm=algorithm or "native", bucket_bytes=size, wire_dtype=wire))
    return plans


def _print_steps(bench: "Train", every: int, row: Measurement, fresh: int) -> None:
    """Prints the row's last `fresh` steps, with the loss at every step that `every` divides."""
    if not strategy_of(row).synchronises:
        return
    times = [time for turn in row.samples[-1] for time in turn]
    steps = zip([*enumerate(times, start=1)][-fresh:], bench.losses[-fresh:], strict=True)
    for (number, seconds), loss in steps:
        line = f"step {number}: {format_seconds(seconds)}"
        if batch := settings_of(row).batch_size * (settings_of(row).accumulate or 1):
            line += f", {figures(row.ranks * batch / seconds)} samples a second"
        print_message(line + f", loss {loss:.4g}" * (number % every == 0))


def train(
    *,
    model: flags.TrainedModel = "resnet101",
    batch_size: flags.BatchSize = None,
    seq_len: Annotated[
        int | None,
        flags.count_option(max=10**7, help="Give each synthetic sample N tokens; by default 128."),
    ] = None,
    dtype: str | None = Option(
        None,
        metavar="TYPE",
        parser=_parse_training_dtype,
        help="Train a synthetic model whose weights and gradients are float32 or bfloat16.",
    ),
    accumulate: Annotated[
        int, flags.count_option(max=10**6, help="A step has N micro-batches of --batch-size.")
    ] = 1,
    strategy: Sequence[str] | None = flags.list_option(
        None,
        parser=parsing.strategies_among(TRAINED),
        help=f"Compare these strategies: any of {', '.join(TRAINED)}. The default is ps. The "
        "strategy none, which does not synchronise the ranks, always runs as the baseline. "
        "diloco and powersgd are lossy.",
    ),
    num_workers: Sequence[int] | None = flags.list_option(
        None, parser=parse_counts, help="Use this many workers. A list gives a scaling table."
    ),
    devices_per_worker: Annotated[
        int, flags.count_option(max=flags.MOST_RANKS, help="Give each worker N ranks.")
    ] = 1,
    bucket_bytes: flags.BucketSizes = None,
    algorithm: flags.Algorithms = None,
    wire_dtype: flags.WireDtypes = None,
    sync_every: flags.SyncEvery = None,
    plan: Annotated[Path | None, flags.file_option(help="Run the Plan in this file.")] = None,
    bench_flags: _TrainFlags,
    rank_flags: flags.RankFlags,
    trace_file: flags.TraceFile = None,
    all_reduce_alg: Annotated[str, Option(hidden=True)] = "simple",
    stats_interval: flags.OldCount = None,
) -> int:
    """Time training steps by strategy, and show where the time goes."""
    counts = _rank_counts(num_workers or [], devices_per_worker, rank_flags.ranks)
    rank_flags = replace(rank_flags, ranks=max(counts, default=rank_flags.ranks))
    given = {"--algorithm": algorithm, "--bucket-bytes": bucket_bytes, "--wire-dtype": wire_dtype}
    if plan:
        saved = _load_plan(plan, {**given, "--sync-every": sync_every})
        plans, strategies = [saved], [saved.strategy, *(strategy or ())]
        outer = {name: getattr(saved, name) for name in OUTER_FIELDS}
        if not bench_flags.backend and saved.backend != "auto":
            bench_flags = replace(bench_flags, backend=[saved.backend])
    else:
        strategies = list(strategy or ["ps"])
        plans = _combine_plans(given, strategies)
        outer = {"sync_every": sync_every or Plan.sync_every}
        if sync_every:
            parsing.require_strategy_with("sync_every", strategies)
    parsing.specs([all_reduce_alg], devices_per_worker, "--all-reduce-alg")
    if all_reduce_alg != "simple" and not any(
        "all_reduce_alg" in STRATEGIES[name].options for name in strategies
    ):
        print_message("--all-reduce-alg has no effect without --strategy simple")
    with start_run(
        rank_flags,
        bench_flags,
        trains=True,
        mpi_by_default=False,
        files={"--trace-file": trace_file},
        model=model,
        inputs=[plan] if plan else [],
    ) as run:
        from gradwire.benchmarks.train.cases import Train
        from gradwire.benchmarks.train.configs import auto_backend, configs, torch_backend
        from gradwire.benchmarks.train.report import REPORT
        from gradwire.harness.workload import training_workload
        from gradwire.models.builtin import MODULES
        from gradwire.models.replicas import is_synthetic

        launch, counts = run.launch, counts or [run.launch.ranks]
        if launch.ranks % devices_per_worker:
            raise UsageError(
                f"{launch.ranks} ranks do not divide into workers of {devices_per_worker} devices; "
                "give --num-workers"
            )
        parsing.specs([each.algorithm for each in plans], min(counts))
        if (seq_len or dtype) and not is_synthetic(model):
            flag = "--seq-len" if seq_len else "--dtype"
            raise UsageError(f"{model} has its own module and data; leave out {flag}")
        if seq_len and model in MODULES and model != "transformer":
            raise UsageError(f"{model} takes no sequence of tokens; leave out --seq-len")
        workload = training_workload(model, batch_size, launch.ranks, dtype)
        named, run.result.workload = bool(bench_flags.backend), workload.facts
        # The default backend has to be usable, as a named one has. Only Gloo may stand in later.
        run.flags = replace(bench_flags, backend=bench_flags.backend or [auto_backend(launch)])
        selection = replace(run.backends(), named=named)
        ddp_backend = None if named else torch_backend(launch)
        strategies = [*dict.fromkeys([*strategies, "none"])]
        tried = configs(selection, strategies, plans, counts, ddp_backend, **outer)
        bench = Train(
            launch=launch,
            selection=selection,
            workload=workload,
            configs=tried,
            batch=batch_size or 1,
            seq_len=seq_len,
            dtype=dtype,
            accumulate=accumulate,
            devices=devices_per_worker,
            all_reduce_alg=all_reduce_alg,
            isolated=True,
            traced_cases=run.traced_cases,
        )
        sampled = partial(_print_steps, bench, stats_interval or 10) if len(tried) == 2 else None
        return run.execute(bench, run.schedule(10 + 6 * len(tried), 1), [REPORT], sampled)


SPEC = BenchmarkSpec("train", train, "gradwire.benchmarks.train.report:REPORT")
