"""`gradwire tune`."""

from functools import partial

from gradwire.cli import flags
from gradwire.cli.request import Request
from gradwire.errors import GradwireError, UsageError
from gradwire.plan.spec import parse_spec

_STRATEGIES = ("ps", "allreduce", "ddp", "simple")
# The others need ranks that they started, or never win, so they have to be named.
_BACKENDS = ("gradwire", "gloo", "nccl", "tcp")
_SECONDS = 120


def tune(
    *,
    model: flags.TrainedModel,
    batch_size: flags.BatchSize = None,
    strategy: flags.TunedStrategies = "ps,allreduce,ddp,simple",
    backend: flags.Backends = None,
    algorithm: flags.Algorithms = None,
    bucket_bytes: flags.BucketSizes = None,
    wire_dtype: flags.WireDtypes = None,
    budget: flags.Budget = None,
    launches: flags.Launches = 1,
    rank_flags: flags.RankFlags,
    plan_out: flags.PlanOut = None,
) -> int:
    """Search for the fastest way to train a model here, and confirm it."""
    from gradwire.plan.plan import Plan

    request = Request.of(
        rank_flags, flags.BenchFlags(backend=backend, budget=budget, launches=launches)
    )
    strategies = flags.chosen("--strategy", strategy, _STRATEGIES)
    sizes = [size for size in flags.bucket_sizes(bucket_bytes) if size is not None]
    wires = [
        str(Plan(wire_dtype=wire).wire_dtype) for wire in flags.wire_dtypes(wire_dtype) if wire
    ]
    algorithms = flags.listed("--algorithm", algorithm)
    if algorithms and "allreduce" not in strategies:
        raise UsageError("--algorithm is for one strategy alone; add allreduce to --strategy")
    if strategies == ["ddp"] and (wires or {*request.backends} - {"gradwire", "gloo", "nccl"}):
        raise UsageError(
            "ddp takes no --wire-dtype, and only gloo, nccl or gradwire; add a strategy"
        )
    with request.site(trains=True) as site:
        from gradwire.analysis.advice import plan_fields
        from gradwire.analysis.tuning import choices
        from gradwire.bench.candidates import Space
        from gradwire.bench.contenders import auto_backend, stock_backend
        from gradwire.bench.lineup import line_up
        from gradwire.bench.tuning import Tuning
        from gradwire.bench.workload import training_workload
        from gradwire.cli.outputs import checked_outputs
        from gradwire.cli.running import (
            Saver,
            is_worth_showing,
            new_result,
            progress_bar,
            schedule_of,
        )
        from gradwire.comm.backends import BACKENDS
        from gradwire.report.terminal import render, show
        from gradwire.results.schema import has_failed

        launch = site.launch
        if launch.ranks < 2:
            raise UsageError("one rank has no communication to tune; use 2 ranks or more")
        for text in algorithms:
            flags.parsed("--algorithm", text, partial(parse_spec, ranks=launch.ranks))
        out, plan_out = checked_outputs({"--out": rank_flags.out, "--plan-out": plan_out}, model)
        offered = (*BACKENDS,) if request.backends else _BACKENDS
        lineup = line_up(launch, site.home, request.backends, [], offered)
        workload = training_workload(model, batch_size)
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
        result, save = new_result(site, workload.facts), Saver(out)
        schedule = schedule_of(request, _SECONDS / launches)
        try:
            with progress_bar() as progress:
                progress("starting ranks", 0)
                Tuning(
                    space, launch, lineup, batch_size or 1, result, schedule, save, progress
                ).run()
        finally:
            if is_worth_showing(result):
                show(render(result))
        _, plans = choices(result)
        if plan_out and not plans:
            raise GradwireError(f"no plan was confirmed, so {plan_out} was not written")
        if plan_out and plans:
            Plan(**plan_fields(plans.best)).save(plan_out)
        if save.error:
            raise save.error
        return int(has_failed(result))
