"""Defines the command `gradwire tune` and its flags."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from gradwire.comm.backends.registry import BACKENDS, TORCH_BACKENDS
from gradwire.errors import GradwireError, UsageError
from gradwire.harness.launching import start_run
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.training.strategies.registry import STRATEGIES, TUNED, lossless

# The other backends need ranks of their own or never win, so they run only when named.
_DEFAULT_BACKENDS = ("gradwire", "gloo", "nccl", "tcp")
_DEFAULT_BUDGET_SECONDS = 120


def tune(
    context: Context,
    *,
    model: flags.TrainedModel = "",
    batch_size: flags.BatchSize = None,
    strategy: Sequence[str] = flags.list_option(
        ",".join(lossless(TUNED)),
        parser=parsing.strategies_among(TUNED),
        help="Try only these strategies. diloco is lossy, and is tried only if it is named.",
    ),
    backend: Annotated[
        flags.Names, flags.backends_option(f"The default is {','.join(_DEFAULT_BACKENDS)}.")
    ] = None,
    algorithm: flags.Algorithms = None,
    bucket_bytes: flags.BucketSizes = None,
    wire_dtype: flags.WireDtypes = None,
    budget: flags.Budget = None,
    launches: int | None = flags.count_option(
        None, max=flags.MOST_LAUNCHES, help="Confirm in N launches; by default as many as fit."
    ),
    rank_flags: flags.RankFlags,
    plan_out: Annotated[
        Path | None, flags.file_option(help="Write the best plan, which Plan.load can read.")
    ] = None,
    yes: Annotated[
        bool, Option("--yes", help="Start the COMMAND many times without asking first.")
    ] = False,
) -> int:
    """Find the fastest plan for your job or a model, and confirm it.

    With a COMMAND, it runs that job for a few steps with each backend, bucket size and wire type.
    With --model, it trains that model itself, and also tries Gradwire's strategies.
    """
    wires = [wire for wire in wire_dtype or () if wire]
    algorithms = list(algorithm or ())
    buckets = [size for size in bucket_bytes or () if size is not None]
    bench_flags = flags.BenchFlags(backend=backend, budget=budget, launches=launches or 1)
    if command := context.args:
        from gradwire.benchmarks.tune.job_command import tune_job

        for_models = {
            "--model": model, "--batch-size": batch_size, "--algorithm": algorithm,
            "--strategy": [*strategy] != lossless(TUNED), "--threads": rank_flags.threads,
            "--device": rank_flags.device != "cpu", "--launcher": rank_flags.launcher,
            "--ray-address": rank_flags.ray_address,
        }  # fmt: skip
        if unused := next((flag for flag, value in for_models.items() if value), None):
            raise UsageError(f"{unused} is not for tuning a command; leave out one of the two")
        return tune_job(command, rank_flags, bench_flags, launches, buckets, wires, plan_out, yes)
    if not model:
        raise UsageError("there is nothing to tune; give --model, or -- and your job's command")
    if {*algorithms} - {"native"}:
        parsing.require_strategy_with("algorithm", strategy)
    if wires:
        parsing.require_strategy_with("wire_dtype", strategy)
    only_torch = all(STRATEGIES[name].kind == "torch" for name in strategy)
    if only_torch and {*(backend or ())} - {*TORCH_BACKENDS}:
        raise UsageError(f"{strategy[0]} runs only on {', '.join(TORCH_BACKENDS)}; add a strategy")
    files = {"--plan-out": plan_out}
    with start_run(rank_flags, bench_flags, trains=True, files=files, model=model) as run:
        from gradwire.benchmarks.train.advice import plan_of
        from gradwire.benchmarks.train.configs import auto_backend, torch_backend
        from gradwire.benchmarks.tune.candidates import SearchSpace
        from gradwire.benchmarks.tune.recommendation import recommendations
        from gradwire.benchmarks.tune.report import REPORT
        from gradwire.benchmarks.tune.search import Tuning
        from gradwire.harness.workload import training_workload
        from gradwire.results.schema import has_failed

        launch, plan_out = run.launch, run.files["--plan-out"]
        if launch.ranks < 2:
            raise UsageError("one rank has no communication to tune; use 2 ranks or more")
        parsing.specs(algorithms, launch.ranks)
        selection = run.backends((*BACKENDS,) if backend else _DEFAULT_BACKENDS)
        workload = training_workload(model, batch_size, launch.ranks)
        space = SearchSpace(
            workload=workload,
            ranks=launch.ranks,
            auto_backend=auto_backend(launch),
            torch_backend=torch_backend(launch),
            strategies=[*strategy],
            backends=[],
            algorithms=algorithms,
            buckets=buckets,
            wires=wires,
        )
        run.result.workload = workload.facts
        schedule = run.schedule(_DEFAULT_BUDGET_SECONDS / bench_flags.launches)
        # The plan is written even if the result cannot be.
        with run.recording([REPORT]):
            run.progress("starting ranks", 0)
            Tuning(run, space, selection, batch_size or 1, schedule, launches).measure()
            _, plans = recommendations(run.result)
            if plan_out and not plans:
                raise GradwireError(f"no plan was confirmed, so {plan_out} was not written")
            if plan_out and plans:
                plan_of(plans.best).save(plan_out)
        return int(has_failed(run.result))


SPEC = BenchmarkSpec("tune", tune, "gradwire.benchmarks.tune.report:REPORT")
