"""`gradwire tune`."""

from typing import Annotated

from typer import Option

from gradwire.comm.backends.registry import BACKENDS, TORCH_BACKENDS
from gradwire.errors import GradwireError, UsageError
from gradwire.harness.request import Request
from gradwire.harness.spec import BenchmarkSpec
from gradwire.options import flags, parsing
from gradwire.training.strategies.registry import STRATEGIES, TUNED

# The others need ranks that they started, or never win, so they have to be named.
_BACKENDS = ("gradwire", "gloo", "nccl", "tcp")
_SECONDS = 120
_ALL_STRATEGIES = ",".join(TUNED)
_Launches = Annotated[
    int | None,
    Option(
        min=1,
        max=flags.MOST_LAUNCHES,
        metavar="N",
        help="Launches of the confirmation. By default, up to 5 that fit.",
    ),
]


def tune(
    *,
    model: flags.TrainedModel,
    batch_size: flags.BatchSize = None,
    strategy: flags.Strategies = _ALL_STRATEGIES,
    backend: flags.Backends = None,
    algorithm: flags.Algorithms = None,
    bucket_bytes: flags.BucketSizes = None,
    wire_dtype: flags.WireDtypes = None,
    budget: flags.Budget = None,
    launches: _Launches = None,
    rank_flags: flags.RankFlags,
    plan_out: flags.PlanOut = None,
) -> int:
    """Search for the fastest way to train a model here, and confirm it."""
    from gradwire.training.plan import Plan

    request = Request.of(
        rank_flags, flags.BenchFlags(backend=backend, budget=budget, launches=launches or 1)
    )
    strategies = parsing.chosen("--strategy", strategy, TUNED)
    sizes = [size for size in parsing.bucket_sizes(bucket_bytes) if size is not None]
    wires = [
        str(Plan(wire_dtype=wire).wire_dtype) for wire in parsing.wire_dtypes(wire_dtype) if wire
    ]
    algorithms = parsing.training_algorithms(algorithm, strategies)
    if all(STRATEGIES[name].kind == "torch" for name in strategies) and (
        wires or {*request.backends} - {*TORCH_BACKENDS}
    ):
        raise UsageError(
            "ddp takes no --wire-dtype, and only gloo, nccl or gradwire; add a strategy"
        )
    with request.context(trains=True) as context:
        from gradwire.benchmarks.train.advice import plan_fields
        from gradwire.benchmarks.train.configs import auto_backend, stock_backend
        from gradwire.benchmarks.tune.candidates import Space
        from gradwire.benchmarks.tune.choice import choices
        from gradwire.benchmarks.tune.report import REPORT
        from gradwire.benchmarks.tune.search import Tuning
        from gradwire.harness.backends import select_backends
        from gradwire.harness.run import new_result, recording, schedule_of
        from gradwire.harness.workload import training_workload
        from gradwire.options.outputs import checked_outputs
        from gradwire.results.schema import has_failed

        launch = context.launch
        if launch.ranks < 2:
            raise UsageError("one rank has no communication to tune; use 2 ranks or more")
        parsing.specs(algorithms, launch.ranks)
        out, plan_out = checked_outputs({"--out": rank_flags.out, "--plan-out": plan_out}, model)
        offered = (*BACKENDS,) if request.backends else _BACKENDS
        selection = select_backends(launch, context.home, request.backends, [], offered)
        workload = training_workload(model, batch_size, launch.ranks)
        space = Space(
            workload=workload,
            ranks=launch.ranks,
            auto=auto_backend(launch),
            stock=stock_backend(launch),
            strategies=strategies,
            backends=[],
            algorithms=algorithms,
            buckets=sizes,
            wires=wires,
        )
        result = new_result(context, workload.facts)
        schedule = schedule_of(request, _SECONDS / request.launches)
        # The plan is written even if the result cannot be.
        with recording(result, out, [REPORT]) as (save, progress):
            progress("starting ranks", 0)
            Tuning(
                space,
                launch,
                selection,
                batch_size or 1,
                result,
                schedule,
                save,
                progress,
                launches,
            ).run()
            _, plans = choices(result)
            if plan_out and not plans:
                raise GradwireError(f"no plan was confirmed, so {plan_out} was not written")
            if plan_out and plans:
                Plan(**plan_fields(plans.best)).save(plan_out)
        return int(has_failed(result))


SPEC = BenchmarkSpec("tune", tune, "gradwire.benchmarks.tune.report:REPORT")
